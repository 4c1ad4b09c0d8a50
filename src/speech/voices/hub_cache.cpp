#include "speech/voices/hub_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "headrace/voice.h"

namespace headrace {

NotDownloadedError::NotDownloadedError(std::string repository, std::vector<std::string> files)
    : Error(fmt::format("The voice has not been downloaded. Speak with it once through `headrace speak`, or run: hf "
                        "download {} {}",
                        repository, fmt::join(files, " "))),
      repository(std::move(repository)),
      files(std::move(files)) {}

namespace speech {
namespace {

namespace fs = std::filesystem;

fs::path cache_folder() {
  constexpr std::pair<const char*, const char*> kPlaces[] = {{"HF_HUB_CACHE", ""},
                                                             {"HUGGINGFACE_HUB_CACHE", ""},
                                                             {"HF_HOME", "hub"},
                                                             {"XDG_CACHE_HOME", "huggingface/hub"},
                                                             {"HOME", ".cache/huggingface/hub"}};
  for (const auto& [variable, rest] : kPlaces) {
    const char* value = std::getenv(variable);
    if (!value || !*value) continue;
    const char* home = std::getenv("HOME");
    return (home && std::string_view(value).starts_with("~/") ? fs::path(home) / (value + 2) : fs::path(value)) / rest;
  }
  return {};
}

}  // namespace

std::vector<fs::path> find_in_hub_cache(const std::string& repository, const std::vector<std::string>& files) {
  std::string name = "models--" + repository;
  const fs::path folder = cache_folder() / name.replace(name.find('/'), 1, "--");
  std::string revision;
  std::ifstream(folder / "refs" / "main") >> revision;
  // Downloading one voice moves the branch on, and leaves the others under the revisions that they came with.
  std::vector<fs::path> snapshots{folder / "snapshots" / revision};
  std::error_code ignored;
  for (const fs::path& snapshot : fs::directory_iterator(folder / "snapshots", ignored)) snapshots.push_back(snapshot);

  std::vector<fs::path> found;
  std::vector<std::string> missing;
  for (const std::string& file : files) {
    const auto snapshot = std::find_if(snapshots.begin(), snapshots.end(),
                                       [&](const fs::path& path) { return fs::is_regular_file(path / file, ignored); });
    if (snapshot == snapshots.end()) {
      missing.push_back(file);
    } else {
      found.push_back(*snapshot / file);
    }
  }
  if (!missing.empty()) throw NotDownloadedError(repository, missing);
  return found;
}

}  // namespace speech
}  // namespace headrace

#include "speech/voices/voice_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <optional>

#include "core/error.h"
#include "os/descriptor.h"
#include "speech/text/unicode.h"
#include "speech/voices/hub_cache.h"

namespace headrace::speech {
namespace {

namespace fs = std::filesystem;

constexpr char kPiperRepository[] = "rhasspy/piper-voices";
constexpr char kKokoroRepository[] = "onnx-community/Kokoro-82M-v1.0-ONNX";
constexpr char kKokoroModel[] = "onnx/model.onnx";
constexpr char kKokoroVocabulary[] = "tokenizer.json";
constexpr char kFirstStyle[] = "af_heart";
constexpr uintmax_t kLargestSmallFileBytes = 64 << 20;

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::vector<fs::path> files_in(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const fs::path& file : fs::directory_iterator(folder, ignored)) {
    // Names that start with a dot are what macOS leaves beside each file on a foreign disk.
    if (file.extension() == extension && is_file(file) && file.filename().native()[0] != '.') files.push_back(file);
  }
  std::sort(files.begin(), files.end());
  return files;
}

std::string list_some(const std::vector<std::string>& names) {
  constexpr size_t kShown = 12;
  const auto end = names.begin() + static_cast<ptrdiff_t>(std::min(names.size(), kShown));
  return fmt::format("{}{}", fmt::join(names.begin(), end, ", "),
                     names.size() > kShown ? fmt::format(" and {} more", names.size() - kShown) : "");
}

fs::path piper_config_of(const fs::path& model) {
  for (const fs::path& config : {fs::path(model) += ".json", fs::path(model).replace_extension(".json")}) {
    if (is_file(config)) return config;
  }
  return {};
}

// The hub's layout, or everything in one folder.
fs::path kokoro_model_in(const fs::path& folder) {
  for (const fs::path& model : {folder / kKokoroModel, folder / "model.onnx"}) {
    if (is_file(model) && piper_config_of(model).empty()) return model;
  }
  for (const fs::path& model : files_in(folder, ".onnx")) {
    if (to_lower(model.filename().native()).starts_with("kokoro")) return model;
  }
  return {};
}

fs::path kokoro_vocabulary_of(const fs::path& model) {
  const fs::path folder = model.parent_path();
  for (const fs::path& file :
       {folder / kKokoroVocabulary, folder.parent_path() / kKokoroVocabulary, folder / "config.json"}) {
    if (is_file(file)) return file;
  }
  return find_in_hub_cache(kKokoroRepository, {kKokoroVocabulary})[0];
}

fs::path choose_style(const fs::path& folder, const std::string& speaker) {
  const std::vector<std::string> styles = styles_in(folder);
  if (speaker.empty() && is_file(folder / (kFirstStyle + std::string(".bin"))))
    return choose_style(folder, kFirstStyle);
  return folder / (styles[find_speaker(speaker, styles)] + ".bin");
}

VoiceFiles from_style(const fs::path& style) {
  const fs::path folder = style.parent_path();
  fs::path model = kokoro_model_in(folder);
  if (model.empty() && folder.filename() == "voices") model = kokoro_model_in(folder.parent_path());
  if (!model.empty()) return {model, kokoro_vocabulary_of(model), style};
  const std::vector<fs::path> cached = find_in_hub_cache(kKokoroRepository, {kKokoroModel, kKokoroVocabulary});
  return {cached[0], cached[1], style};
}

VoiceFiles from_model(const fs::path& model, const std::string& speaker) {
  if (const fs::path config = piper_config_of(model); !config.empty()) return {model, config};
  const fs::path folder = model.parent_path();
  for (const fs::path& styles : {folder / "voices", folder.parent_path() / "voices", folder}) {
    if (!styles_in(styles).empty()) return {model, kokoro_vocabulary_of(model), choose_style(styles, speaker)};
  }
  throw Error(
      fmt::format("{0} is a model without its voice. Piper needs {1}.json beside it, and Kokoro needs a folder "
                  "called voices with .bin files.",
                  model.native(), model.filename().native()));
}

VoiceFiles from_folder(const fs::path& folder, const std::string& speaker) {
  if (const fs::path model = kokoro_model_in(folder); !model.empty()) return from_model(model, speaker);
  const std::vector<fs::path> models = files_in(folder, ".onnx");
  if (models.size() == 1) return from_model(models[0], speaker);
  if (models.size() > 1) {
    std::vector<std::string> names;
    for (const fs::path& model : models) names.push_back(model.filename());
    throw Error(fmt::format("{} holds several voices. Name one of its files: {}.", folder.native(), list_some(names)));
  }
  if (!styles_in(folder).empty()) return from_style(choose_style(folder, speaker));
  throw Error(fmt::format("{} holds no voice: neither a Piper .onnx file nor a Kokoro .bin file.", folder.native()));
}

std::optional<VoiceFiles> from_path(const std::string& name, const std::string& speaker) {
  std::error_code ignored;
  fs::path path = fs::absolute(name, ignored).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  if (fs::is_directory(path, ignored)) return from_folder(path, speaker);
  if (!is_file(path)) path += ".onnx";
  if (!is_file(path)) return std::nullopt;
  if (path.extension() == ".onnx") return from_model(path, speaker);
  if (path.extension() == ".bin") return from_style(speaker.empty() ? path : choose_style(path.parent_path(), speaker));
  if (path.extension() == ".json" && is_file(path.parent_path() / path.stem())) {
    return VoiceFiles{path.parent_path() / path.stem(), path};
  }
  // A stray file may share a voice's name.
  if (name.find_first_of("./") == name.npos) return std::nullopt;
  throw Error(fmt::format("{} is not a voice. Name a Piper .onnx file, a Kokoro .bin file or their folder.", name));
}

bool is_plain_name(const std::string& name) {
  const std::u32string letters = to_utf32(name);
  return std::all_of(letters.begin(), letters.end(),
                     [](char32_t c) { return is_alphanumeric(c) || c == '_' || c == '-'; });
}

std::optional<VoiceFiles> from_hub(const std::string& name, const std::string& speaker) {
  if (name == "kokoro" || name == kKokoroRepository) return from_hub(kFirstStyle, speaker);
  if (!is_plain_name(name)) return std::nullopt;
  const size_t underscore = name.find('_'), first = name.find('-'), last = name.rfind('-');
  if (underscore < first && first < last) {  // As in en_US-john-medium.
    const std::string model = fmt::format("{}/{}/{}/{}/{}.onnx", name.substr(0, underscore), name.substr(0, first),
                                          name.substr(first + 1, last - first - 1), name.substr(last + 1), name);
    const std::vector<fs::path> cached = find_in_hub_cache(kPiperRepository, {model + ".json", model});
    return VoiceFiles{cached[1], cached[0]};
  }
  if (underscore != 2 || (name[1] != 'f' && name[1] != 'm') || first != name.npos) return std::nullopt;
  if (!speaker.empty()) return from_hub(speaker, "");
  const std::vector<fs::path> cached =
      find_in_hub_cache(kKokoroRepository, {fmt::format("voices/{}.bin", name), kKokoroVocabulary, kKokoroModel});
  return VoiceFiles{cached[2], cached[1], cached[0]};
}

}  // namespace

VoiceFiles find_voice(const std::string& name, const std::string& speaker) {
  std::optional<VoiceFiles> files = name.empty() ? std::nullopt : from_path(name, speaker);
  if (!files) files = from_hub(name, speaker);
  if (files) return *files;
  throw Error(fmt::format(R"(There is no voice "{}"{}: it is neither a path that exists nor a name such as )"
                          "en_US-ljspeech-medium or af_heart. `headrace speak --list-voices` shows the names.",
                          name, speaker.empty() ? "" : fmt::format(R"( with speaker "{}")", speaker)));
}

std::vector<std::string> styles_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path& file : files_in(folder, ".bin")) names.push_back(file.stem());
  return names;
}

size_t find_speaker(const std::string& speaker, const std::vector<std::string>& speakers) {
  if (speaker.empty()) return 0;
  size_t position = std::find(speakers.begin(), speakers.end(), speaker) - speakers.begin();
  if (position < speakers.size()) return position;
  const char* end = speaker.data() + speaker.size();
  const auto [stop, error] = std::from_chars(speaker.data(), end, position);
  if (stop == end && error == std::errc() && position < std::max<size_t>(speakers.size(), 1)) return position;
  if (speakers.empty()) throw Error(fmt::format(R"(This voice has one speaker, so "{}" cannot be chosen.)", speaker));
  throw Error(fmt::format(R"(This voice has no speaker "{}". Use a number from 0 to {}, or one of {}.)", speaker,
                          speakers.size() - 1, list_some(speakers)));
}

std::string read_small_file(const fs::path& file) {
  std::error_code error;
  const uintmax_t size = fs::file_size(file, error);
  if (error) throw Error(fmt::format("Cannot read {}: {}.", file.native(), error.message()));
  if (size > kLargestSmallFileBytes) {
    throw Error(fmt::format("{} has {} bytes, too many for a voice's settings or styles.", file.native(), size));
  }
  std::string bytes(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size))) {
    throw Error(fmt::format("Cannot read {}: {}.", file.native(), os::describe_errno()));
  }
  if (bytes.starts_with("version https://git-lfs")) {
    throw Error(fmt::format("{} is only a Git LFS pointer. Run `git lfs pull` in its folder.", file.native()));
  }
  return bytes;
}

}  // namespace headrace::speech

// Finds a voice's files from a path or a name.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace headrace::speech {

struct VoiceFiles {
  std::filesystem::path model;
  std::filesystem::path config;  // Piper's settings, or Kokoro's vocabulary.
  std::filesystem::path style;   // Kokoro's voice. Empty for Piper.

  bool is_kokoro() const { return !style.empty(); }
};

// Throws NotDownloadedError if some are on the hub but not in its cache.
VoiceFiles find_voice(const std::string& name, const std::string& speaker);

// The names of the Kokoro voices in a folder, in order.
std::vector<std::string> styles_in(const std::filesystem::path& folder);

// The position of the speaker with this name or, failing that, this number.
size_t find_speaker(const std::string& speaker, const std::vector<std::string>& speakers);

// All of a file that is not the model, and so is small.
std::string read_small_file(const std::filesystem::path& file);

}  // namespace headrace::speech

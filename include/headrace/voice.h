// Speaks text in a Piper or Kokoro voice. See docs/speech.md.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/error.h"
#include "headrace/export.h"
#include "headrace/model.h"

namespace headrace {

// A voice needs files from the Hugging Face hub that its cache on this machine lacks. This library downloads nothing.
struct NotDownloadedError : Error {
  NotDownloadedError(std::string repository, std::vector<std::string> files);
  std::string repository;
  std::vector<std::string> files;
};

struct VoiceOptions {
  std::string speaker;   // One of Voice::speakers(), or its position there. Empty for the voice's first.
  std::string language;  // An espeak-ng voice to read the text with, in place of the voice's own.
  ModelOptions model;
};

struct SpeakOptions {
  float speed = 1;               // From 0.25 to 4.
  std::optional<uint64_t> seed;  // The same seed and text give the same samples; with none, each call may differ.
  float pause_seconds = 0;       // Silence added between sentences.
  float noise = 1;               // Scales a Piper voice's random variation, from 0 to 2. Kokoro has no such input.
  std::function<void()> poll;    // As in RunOptions.
};

// A text being spoken. It keeps its voice alive, and is for one thread at a time.
class HEADRACE_API Speech {
 public:
  ~Speech();
  Speech(Speech&&) noexcept;
  Speech& operator=(Speech&&) noexcept;

  // The next sentence, or part of a long one; nothing at the end. If the model throws, the next call tries again.
  std::optional<std::vector<float>> next();
  // The share of the text that next() has returned, from 0 to 1.
  double progress() const;

 private:
  friend class Voice;
  struct State;
  explicit Speech(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

// Texts are UTF-8; decode_text in headrace/text.h makes that of a file. One with nothing to say is an Error.
// Safe to use from several threads, and copies share the model.
class HEADRACE_API Voice {
 public:
  // `name` is a folder, a Piper voice's .onnx file, a Kokoro voice's .bin file, or the name of a voice in the
  // Hugging Face cache, such as "en_US-ljspeech-medium" or "af_heart".
  explicit Voice(const std::string& name, const VoiceOptions& options = {});

  // Mono samples, nominally in [-1, 1].
  std::vector<float> speak(std::string text, const SpeakOptions& options = {}) const;
  // The same samples in pieces, with memory that does not grow with their number.
  Speech stream(std::string text, const SpeakOptions& options = {}) const;
  // What the model is given: a line for each piece.
  std::string phonemes(std::string_view text) const;

  int sample_rate() const;
  const std::vector<std::string>& speakers() const;  // Empty if the voice has only one.
  const Model& model() const;

 private:
  friend class Speech;
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace headrace

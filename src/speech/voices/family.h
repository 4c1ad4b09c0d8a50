// What differs between Piper and Kokoro: the alphabet, and the inputs of the model.
#pragma once

#include <memory>
#include <span>

#include "headrace/voice.h"
#include "speech/voices/voice_files.h"

namespace headrace::speech {

class Family {
 public:
  virtual ~Family() = default;

  // The mark that the voice knows in place of a Token's, or 0 for none.
  virtual char32_t mark_for(char32_t mark, bool ends_sentence) const = 0;
  // From espeak-ng's IPA for some words to the voice's alphabet, less whatever that lacks.
  virtual std::u32string spell(std::u32string_view ipa) const = 0;
  virtual std::vector<int64_t> ids(std::u32string_view phonemes) const = 0;

  // Throws Error if the model does not take what inputs() gives.
  virtual void check(const Model& model) const = 0;
  virtual Model::Arrays inputs(std::span<const int64_t> ids, const SpeakOptions& options, const Model& model) const = 0;

  int sample_rate = 0;
  std::string language;  // An espeak-ng voice.
  std::vector<std::string> speakers;
};

std::unique_ptr<Family> open_piper(const VoiceFiles& files, const VoiceOptions& options);
std::unique_ptr<Family> open_kokoro(const VoiceFiles& files, const VoiceOptions& options);

}  // namespace headrace::speech

// Everything before the model: from a text to the phonemes of one piece after another.
#pragma once

#include <deque>

#include "speech/phonemes/espeak.h"
#include "speech/text/sentences.h"
#include "speech/voices/family.h"

namespace headrace::speech {

// How one voice pronounces. Safe to share between threads.
class Pronouncer {
 public:
  Pronouncer(const std::string& voice, const VoiceOptions& options);

  const VoiceFiles& files() const { return files_; }
  const Family& family() const { return *family_; }
  Language language() const { return language_of(family_->language); }
  void require_ready() { espeak_.require_ready(); }

  // Phonemes and marks in the voice's alphabet. Empty if no word makes a sound.
  std::u32string pronounce(Sentence sentence);

 private:
  void pronounce_clause(std::span<Token> clause);

  VoiceFiles files_;
  std::unique_ptr<Family> family_;
  Espeak espeak_;
};

struct Piece {
  std::u32string phonemes;
  bool starts_sentence = false;
  double progress = 0;  // The share of the text up to its end.
};

class Reader {
 public:
  // Both must outlive it. Throws Error if the text is not UTF-8 or has nothing to say.
  Reader(Pronouncer& pronouncer, std::string_view utf8);

  std::optional<Piece> next();

 private:
  void read_sentence();

  Pronouncer& pronouncer_;
  size_t text_bytes_;
  SentenceSplitter sentences_;
  std::deque<Piece> pieces_;
};

}  // namespace headrace::speech

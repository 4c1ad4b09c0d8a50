// Groups tokens into sentences, as they are asked for, in time and memory that do not depend on what lies ahead.
#pragma once

#include <optional>
#include <vector>

#include "speech/text/abbreviations.h"
#include "speech/text/tokens.h"

namespace headrace::speech {

// Has at least one word. Abbreviations are spelt out, so a word may hold spaces.
using Sentence = std::vector<Token>;

class SentenceSplitter {
 public:
  // A sentence that runs on is cut at a mark after half as many tokens as this, and at the latest here.
  static constexpr size_t kMostTokens = 1000;

  SentenceSplitter(std::string_view utf8, Language language) : tokens_(utf8), language_(language) {}

  std::optional<Sentence> next();
  size_t offset() const { return tokens_.offset(); }

 private:
  // Each says whether the sentence has ended.
  bool take_word(Sentence& sentence);
  bool take_marks(Sentence& sentence);

  char32_t mark_at(size_t ahead);
  bool is_stop_at(size_t ahead);
  std::string_view word_from(size_t ahead, bool across_blank_line);

  Tokenizer tokens_;
  Language language_;
};

}  // namespace headrace::speech

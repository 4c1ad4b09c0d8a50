// Tells an abbreviation's full stop from a sentence's, and spells out the common ones of English and German.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace headrace::speech {

// Which rules apply beyond espeak-ng's own.
enum class Language { kEnglish, kGerman, kOther };

// From the name of an espeak-ng voice, such as "en-us".
Language language_of(std::string_view espeak_voice);

struct Abbreviation {
  std::string spoken;
  bool ends_sentence = false;  // Its stop is the sentence's as well.
};

struct Neighbours {
  std::string_view previous;  // Empty at the start of a sentence.
  std::string_view next;      // Empty at the end of a paragraph.
  bool has_stop = false;
  bool next_has_stop = false;
  bool mark_follows = false;  // A comma or the like, so the sentence goes on.
};

// `word` is without its last stop.
std::optional<Abbreviation> read_abbreviation(std::string_view word, const Neighbours& around, Language language);

}  // namespace headrace::speech

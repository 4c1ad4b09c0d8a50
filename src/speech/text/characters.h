// Gives the many ways of typing one thing a single spelling, and removes what is not speech.
#pragma once

#include <string>

namespace headrace::speech {

constexpr char32_t kSoftHyphen = U'\u00AD';

// Appends the plain form of `c`, which may be nothing. Every line break becomes '\n', and other blanks, emoji and
// control codes become ' '. Square brackets, which espeak-ng would take for phoneme input, never come out.
void append_plain(char32_t c, std::u32string& text);

}  // namespace headrace::speech

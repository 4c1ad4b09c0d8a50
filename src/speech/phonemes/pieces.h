// Cuts a sentence's phonemes into pieces that a model can take.
#pragma once

#include <string>
#include <vector>

namespace headrace::speech {

// Kokoro's limit. Piper has none, but its attention grows with the square of the length.
constexpr size_t kMostPhonemes = 510;

// Cuts after a mark where one is near and otherwise between words, dropping only the space there. Pieces are of
// similar lengths, since a voice says a few stray words badly. Only a word longer than the limit is itself cut.
std::vector<std::u32string> cut_into_pieces(std::u32string_view phonemes, size_t limit = kMostPhonemes);

}  // namespace headrace::speech

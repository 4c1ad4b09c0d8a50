#include "speech/phonemes/pieces.h"

#include "speech/text/tokens.h"
#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

// The space nearest to an even share, where one after a mark counts as nearer by half that share.
size_t best_cut(std::u32string_view phonemes, size_t limit) {
  const size_t share = phonemes.size() / ((phonemes.size() + limit - 1) / limit);
  size_t best = limit, best_distance = SIZE_MAX;
  for (size_t space = phonemes.find(' ', 1); space <= limit; space = phonemes.find(' ', space + 1)) {
    const char32_t before = phonemes[space - 1];
    const bool follows_mark =
        is_one_of(before, kPauseMarks) || is_one_of(before, kFinalMarks) || is_one_of(before, kClosingMarks);
    const size_t distance = (space > share ? space - share : share - space) + (follows_mark ? 0 : share / 2);
    if (distance < best_distance) {
      best = space;
      best_distance = distance;
    }
  }
  return best;
}

}  // namespace

std::vector<std::u32string> cut_into_pieces(std::u32string_view phonemes, size_t limit) {
  std::vector<std::u32string> pieces;
  while (phonemes.size() > limit) {
    const size_t cut = best_cut(phonemes, limit);
    pieces.emplace_back(phonemes.substr(0, cut));
    phonemes.remove_prefix(cut + (phonemes[cut] == ' '));
  }
  if (!phonemes.empty()) pieces.emplace_back(phonemes);
  return pieces;
}

}  // namespace headrace::speech

#include "speech/text/sentences.h"

#include <algorithm>

#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

// Enough for ?!”) and the like. More in a row say nothing more.
constexpr size_t kMostMarksInARow = 4;

void append_mark(Sentence& sentence, char32_t mark) {
  const auto last_word = std::find_if(sentence.rbegin(), sentence.rend(), [](const Token& t) { return !t.mark; });
  const size_t run = last_word - sentence.rbegin();
  if (last_word == sentence.rend() && !is_one_of(mark, kOpeningMarks)) return;
  if (run > 0 && mark == '.' && is_one_of(sentence.back().mark, U".…")) {
    sentence.back().mark = U'…';
  } else if (run < kMostMarksInARow && (run == 0 || sentence.back().mark != mark)) {
    sentence.push_back({.mark = mark});
  }
}

std::string_view first_word(const Sentence& sentence) {
  const auto word = std::find_if(sentence.begin(), sentence.end(), [](const Token& t) { return !t.mark; });
  return word == sentence.end() ? std::string_view() : word->word;
}

bool starts_lower(std::string_view word) { return is_lower(first_code_point(word)); }

}  // namespace

char32_t SentenceSplitter::mark_at(size_t ahead) {
  const Token* token = tokens_.peek(ahead);
  return token ? token->mark : 0;
}

// A full stop that touches the word before it and is not the start of an ellipsis.
bool SentenceSplitter::is_stop_at(size_t ahead) {
  return mark_at(ahead) == '.' && !tokens_.peek(ahead)->follows_space && mark_at(ahead + 1) != '.';
}

std::string_view SentenceSplitter::word_from(size_t ahead, bool across_blank_line) {
  for (size_t i = ahead; i <= ahead + kMostMarksInARow; ++i) {
    const Token* token = tokens_.peek(i);
    if (!token || token->starts_block) break;
    if (token->follows_blank_line && !across_blank_line && !starts_lower(token->word)) break;
    if (!token->mark) return token->word;
  }
  return {};
}

bool SentenceSplitter::take_word(Sentence& sentence) {
  Token token = tokens_.take();
  Neighbours around{.previous = sentence.empty() ? std::string_view() : sentence.back().word,
                    .has_stop = is_stop_at(0)};
  around.next = word_from(around.has_stop, false);
  around.next_has_stop = is_stop_at(around.has_stop + 1);
  around.mark_follows = is_one_of(mark_at(around.has_stop), U",;:—!?");
  std::optional<Abbreviation> abbreviation = read_abbreviation(token.word, around, language_);
  if (abbreviation) token.word = std::move(abbreviation->spoken);
  sentence.push_back(std::move(token));
  if (!abbreviation || !around.has_stop) return false;
  if (abbreviation->ends_sentence) return take_marks(sentence);
  tokens_.take();
  return false;
}

bool SentenceSplitter::take_marks(Sentence& sentence) {
  const char32_t first = tokens_.take().mark;
  append_mark(sentence, first);
  if (first_word(sentence).empty()) return false;
  if (!is_one_of(first, kFinalMarks)) return is_one_of(first, kPauseMarks) && sentence.size() > kMostTokens / 2;
  while ((is_one_of(mark_at(0), kFinalMarks) || is_one_of(mark_at(0), kClosingMarks)) &&
         !tokens_.peek()->follows_blank_line && !tokens_.peek()->starts_block) {
    append_mark(sentence, tokens_.take().mark);
  }
  if (is_one_of(mark_at(0), U",;:")) return false;
  // Lower case goes on, as in “Why?” she asked, unless the text has no capitals to go by.
  if (!starts_lower(word_from(0, true))) return true;
  return starts_lower(first_word(sentence)) && is_one_of(sentence.back().mark, U".!?");
}

std::optional<Sentence> SentenceSplitter::next() {
  Sentence sentence;
  while (const Token* token = tokens_.peek()) {
    if (sentence.size() >= kMostTokens || (token->starts_block && !first_word(sentence).empty())) break;
    // A blank line ends a heading, but not a sentence that runs across a page break or is double-spaced.
    if (token->follows_blank_line && !first_word(sentence).empty() && sentence.back().mark != ',' &&
        !starts_lower(token->word)) {
      break;
    }
    if (token->mark ? take_marks(sentence) : take_word(sentence)) break;
  }
  if (first_word(sentence).empty()) return std::nullopt;
  return sentence;
}

}  // namespace headrace::speech

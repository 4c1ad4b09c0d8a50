#include "speech/text/tokens.h"

#include <algorithm>
#include <utility>

#include "speech/text/characters.h"
#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

// Bounds the work on text with no spaces.
constexpr size_t kLongestChunk = 200;

// Whether the full stop between `word` and `rest` is part of the word, as in 2.75, .5, U.S.A. and example.com.
bool is_inner_stop(std::u32string_view word, std::u32string_view rest) {
  if (rest.empty() || !is_alphanumeric(rest[0])) return false;
  if (word.empty()) return is_digit(rest[0]);
  const bool lacks_only_a_space =
      word.size() > 1 && is_lower(word.back()) && rest.size() > 1 && is_upper(rest[0]) && is_lower(rest[1]);
  return !lacks_only_a_space;
}

// Whether a hyphen at the end of a line only divides a word, as in exam-ple, and is not its own, as in well-known.
// With no dictionary, that shows only in a half that is no word by itself.
bool divides_a_word(std::u32string_view before, std::string_view after) {
  const auto start = std::find_if_not(before.rbegin(), before.rend(), is_letter).base();
  const std::string head = to_lower(to_utf8(std::u32string(start, before.end())));
  const std::string_view tail = after.substr(0, after.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
  const auto is_ending = [](std::string_view part) {
    return is_listed(part,
                     "able al ally ance ant ary ate ated ation ber ble cal ceive cial cle dent der ding dle ed ence "
                     "ent er ern est ful fully ger ible ical ies ily ing ion ious ish ism ist ity ive ize ized lar "
                     "lem less lic ly ment mon nal ner ness ning ous per ple rial ry sion sive tain tal tant "
                     "ted tence ter ther tial tic ties ting tion tional tive tle tor tory ture ty ver ward");
  };
  if (tail.empty()) return false;
  return is_listed(head, "ac ap be com con de dif dis em en es im inter ob per pos sug sur trans un") ||
         is_ending(tail) || (tail.ends_with('s') && is_ending(tail.substr(0, tail.size() - 1)));
}

}  // namespace

const Token* Tokenizer::peek(size_t ahead) {
  while (tokens_.size() <= ahead && offset_ < text_.size()) read_chunk();
  return ahead < tokens_.size() ? &tokens_[ahead] : nullptr;
}

Token Tokenizer::take() {
  peek();
  Token token = std::move(tokens_.front());
  tokens_.pop_front();
  return token;
}

// After a hyphen: moves to the next line if the word goes on there.
bool Tokenizer::skip_wrap_inside_word() {
  size_t next = std::min(text_.find_first_not_of(" \t\r\n", offset_), text_.size());
  const std::string_view gap = text_.substr(offset_, next - offset_);
  const auto count = [&](char c) { return std::count(gap.begin(), gap.end(), c); };
  if ((count('\n') > 0 ? count('\n') : count('\r')) != 1) return false;
  if (!is_alphanumeric(first_code_point(text_.substr(next)))) return false;
  offset_ = next;
  return true;
}

// Reads up to and including the next blank.
void Tokenizer::read_chunk() {
  std::u32string chunk;
  while (offset_ < text_.size() && chunk.size() < kLongestChunk && chunk.find_first_of(U" \n") == chunk.npos) {
    const char32_t c = read_code_point(text_, offset_).value_or(' ');
    // CR LF is one line break, and so is CR CR LF, which is what converting it twice leaves.
    if (c == '\r' && (text_.substr(offset_).starts_with("\n") || text_.substr(offset_).starts_with("\r\n"))) continue;
    // A terminal's colour code, as in text piped from another program.
    if (c == '\x1B' && text_.substr(offset_).starts_with('[')) {
      offset_ = std::min(text_.find_first_not_of("0123456789;?", offset_ + 1), text_.size() - 1);
      read_code_point(text_, offset_);
      continue;
    }
    const bool is_in_word = !chunk.empty() && is_alphanumeric(chunk.back());
    append_plain(c, chunk);
    if (!is_in_word || (c != kSoftHyphen && chunk.back() != '-') || !skip_wrap_inside_word()) continue;
    if (chunk.back() == '-' && divides_a_word({chunk.data(), chunk.size() - 1}, text_.substr(offset_, kLongestChunk))) {
      chunk.pop_back();
    }
  }
  if (line_breaks_ > 1) is_in_list_ = false;
  if (line_breaks_ == 0 || !read_line_marker(chunk)) cut(normalize(chunk, NormalForm::kNfc));
}

// Takes the hashes, bullet or number that starts a line of Markdown or the like.
bool Tokenizer::read_line_marker(std::u32string_view chunk) {
  if (chunk.size() < 2 || chunk.back() != ' ') return false;
  chunk.remove_suffix(1);
  if (chunk.find_first_not_of('#') == chunk.npos) return starts_block_ = is_in_heading_ = true;
  // Wrapped prose may also have a dash or a sentence's last number at the start of a line.
  const bool may_be_item = is_in_list_ || is_after_stop_ || starts_block_ || line_breaks_ > 1;
  const std::u32string_view number = chunk.substr(0, chunk.size() - 1);
  const bool is_numbered = is_one_of(chunk.back(), U".)") && !number.empty() && number.size() <= 2 &&
                           std::all_of(number.begin(), number.end(), is_digit);
  if (chunk != U"*" && !(may_be_item && (is_numbered || chunk == U"-" || chunk == U"—"))) return false;
  starts_block_ = is_in_list_ = true;
  if (is_numbered) {
    add({.word = to_utf8(number)});
    add({.mark = ','});
    is_after_space_ = true;
  }
  return true;
}

void Tokenizer::cut(const std::u32string& chunk) {
  size_t start = 0;
  for (size_t i = 0; i < chunk.size(); ++i) {
    const char32_t c = chunk[i];
    const std::u32string_view word = std::u32string_view(chunk).substr(start, i - start);
    const std::u32string_view rest = std::u32string_view(chunk).substr(i + 1);
    const char32_t next = rest.empty() ? ' ' : rest[0];
    const bool is_before_space = is_one_of(next, U" \n");
    const bool is_alone = word.empty() && is_after_space_ && is_before_space;
    const bool is_between_digits = !word.empty() && is_digit(word.back()) && is_digit(next);

    char32_t mark = c;
    if ((c == '.' || c == '-') && next == c) {
      mark = c == '.' ? U'…' : U'—';
      i = std::min(chunk.find_first_not_of(c, i), chunk.size()) - 1;
    } else if (c == '-' && is_alone) {
      mark = U'—';
    } else if (c == '"') {
      const bool opens =
          is_alone ? !is_in_quote_ : word.empty() && (is_after_space_ || is_alphanumeric(next)) && !is_before_space;
      is_in_quote_ = opens;
      mark = opens ? U'“' : U'”';
    } else if (c == ' ' || c == '\n') {
      mark = 0;
    } else if (!is_one_of(c, U".,:;!?…—()¿¡") || (c == '.' && is_inner_stop(word, rest)) ||
               (c == ',' && is_between_digits) || (c == ':' && (is_between_digits || next == '/'))) {
      continue;
    }
    add_word(word);
    start = i + 1;
    if (mark) add({.mark = mark});
    is_after_space_ |= !mark;
    if (c == '\n') starts_block_ |= std::exchange(is_in_heading_, false);
    line_breaks_ = std::min(line_breaks_ + (c == '\n'), 2);
  }
  add_word(std::u32string_view(chunk).substr(start));
}

void Tokenizer::add_word(std::u32string_view word) {
  if (word == U"*" && is_after_number_ && line_breaks_ == 0) return add({.word = "×"});
  if ((word == U"<" || word == U">") && line_breaks_ == 0 && is_after_space_) return add({.word = to_utf8(word)});
  // Single quotes, and the signs of emphasis and quotation in plain text.
  constexpr std::u32string_view kDecoration = U"'*~<>-";
  const auto is_signed = [&] {
    return word.size() > 1 && (word[0] == '-' ? !is_letter(word[1]) : is_one_of(word[0], U"~<>") && is_digit(word[1]));
  };
  while (!word.empty() && is_one_of(word.back(), kDecoration)) word.remove_suffix(1);
  while (!word.empty() && (is_combining(word[0]) || (is_one_of(word[0], kDecoration) && !is_signed()))) {
    word.remove_prefix(1);
  }
  // A sign alone is read, as in "you & me", but not a ruled line or a heading's hashes.
  const bool is_sign = word.size() == 1 && word != U"#";
  if (is_sign || std::any_of(word.begin(), word.end(), is_alphanumeric)) add({.word = to_utf8(word)});
}

void Tokenizer::add(Token token) {
  token.follows_space = std::exchange(is_after_space_, false);
  token.follows_blank_line = std::exchange(line_breaks_, 0) > 1;
  token.starts_block = std::exchange(starts_block_, false);
  is_after_stop_ = is_one_of(token.mark, U".!?:");
  is_after_number_ = !token.word.empty() && is_digit(token.word.back());
  tokens_.push_back(std::move(token));
}

}  // namespace headrace::speech

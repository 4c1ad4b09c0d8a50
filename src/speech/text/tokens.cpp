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
    if (is_in_word && (c == kSoftHyphen || chunk.back() == '-')) skip_wrap_inside_word();
  }
  cut(normalize(chunk, NormalForm::kNfc));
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
    line_breaks_ = std::min(line_breaks_ + (c == '\n'), 2);
  }
  add_word(std::u32string_view(chunk).substr(start));
}

void Tokenizer::add_word(std::u32string_view word) {
  if (word == U"*" && is_after_number_ && line_breaks_ == 0) return add({.word = "×"});
  // Single quotes, and the signs of emphasis and quotation in plain text.
  constexpr std::u32string_view kDecoration = U"'*~<>-";
  const auto is_minus = [&] { return word[0] == '-' && word.size() > 1 && !is_letter(word[1]); };
  while (!word.empty() && is_one_of(word.back(), kDecoration)) word.remove_suffix(1);
  while (!word.empty() && (is_combining(word[0]) || (is_one_of(word[0], kDecoration) && !is_minus()))) {
    word.remove_prefix(1);
  }
  // A sign alone is read, as in "you & me", but not a ruled line or a heading's hashes.
  const bool is_sign = word.size() == 1 && word != U"#";
  if (is_sign || std::any_of(word.begin(), word.end(), is_alphanumeric)) add({.word = to_utf8(word)});
}

void Tokenizer::add(Token token) {
  token.follows_space = std::exchange(is_after_space_, false);
  token.follows_blank_line = std::exchange(line_breaks_, 0) > 1;
  is_after_number_ = !token.word.empty() && is_digit(token.word.back());
  tokens_.push_back(std::move(token));
}

}  // namespace headrace::speech

// Cuts text into words and punctuation marks, as they are asked for.
#pragma once

#include <deque>
#include <string>
#include <string_view>

namespace headrace::speech {

// These are all the marks. A quote opens or closes by its position, however it was typed.
constexpr std::u32string_view kOpeningMarks = U"“(¿¡";
constexpr std::u32string_view kClosingMarks = U"”)";
constexpr std::u32string_view kPauseMarks = U",;:—";
constexpr std::u32string_view kFinalMarks = U".!?…";

struct Token {
  std::string word;   // In NFC. Empty for a mark.
  char32_t mark = 0;  // 0 for a word.
  bool follows_space = false;
  bool follows_blank_line = false;
  bool starts_block = false;  // A list item, a heading, or what follows a heading.
};

class Tokenizer {
 public:
  explicit Tokenizer(std::string_view utf8) : text_(utf8) {}

  // Null past the end. Valid until that token is taken.
  const Token* peek(size_t ahead = 0);
  Token take();
  // How many bytes have been read, which is a few words past what has been taken.
  size_t offset() const { return offset_; }

 private:
  void read_chunk();
  bool skip_wrap_inside_word();
  bool read_line_marker(std::u32string_view chunk);
  void cut(const std::u32string& chunk);
  void add_word(std::u32string_view word);
  void add(Token token);

  std::string_view text_;
  size_t offset_ = 0;
  std::deque<Token> tokens_;
  int line_breaks_ = 1;  // Since the last token.
  bool is_after_space_ = true;
  bool is_after_number_ = false;
  bool is_after_stop_ = true;  // Or a colon, or nothing yet.
  bool is_in_quote_ = false;
  bool is_in_list_ = false;
  bool is_in_heading_ = false;
  bool starts_block_ = false;
};

}  // namespace headrace::speech

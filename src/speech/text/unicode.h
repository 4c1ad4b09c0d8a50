// UTF-8, normal forms and character classes, through utf8proc. None of it depends on the locale.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace headrace::speech {

// Reads the code point at `offset` and moves past it. A byte that starts none gives nothing, and is passed alone.
std::optional<char32_t> read_code_point(std::string_view utf8, size_t& offset);
char32_t first_code_point(std::string_view utf8);  // 0 if there is none.
size_t find_invalid_utf8(std::string_view bytes);  // npos if there is none.

std::u32string to_utf32(std::string_view utf8);
std::string to_utf8(std::u32string_view text);

enum class NormalForm { kNfc, kNfd, kNfkc };
std::u32string normalize(std::u32string_view text, NormalForm form);
std::string to_lower(std::string_view utf8);

constexpr bool is_digit(char32_t c) { return c >= '0' && c <= '9'; }
bool is_letter(char32_t c);
bool is_upper(char32_t c);
bool is_lower(char32_t c);
bool is_combining(char32_t c);
bool is_alphanumeric(char32_t c);  // Letters, their accents, and numbers of any script.

constexpr bool is_one_of(char32_t c, std::u32string_view set) { return set.find(c) != set.npos; }

// Whether `word` is in a list of words with a space between each two.
bool is_listed(std::string_view word, std::string_view list);

}  // namespace headrace::speech

#include "speech/text/unicode.h"

#include <utf8proc.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace headrace::speech {
namespace {

bool is_in(char32_t c, utf8proc_category_t first, utf8proc_category_t last) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(c));
  return category >= first && category <= last;
}

}  // namespace

std::optional<char32_t> read_code_point(std::string_view utf8, size_t& offset) {
  utf8proc_int32_t c = 0;
  const utf8proc_ssize_t length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(utf8.data()) + offset,
                                                   static_cast<utf8proc_ssize_t>(utf8.size() - offset), &c);
  offset += length > 0 ? length : 1;
  return length > 0 ? std::optional<char32_t>(c) : std::nullopt;
}

char32_t first_code_point(std::string_view utf8) {
  size_t offset = 0;
  return read_code_point(utf8, offset).value_or(0);
}

size_t find_invalid_utf8(std::string_view bytes) {
  for (size_t offset = 0; offset < bytes.size();) {
    const size_t start = offset;
    if (!read_code_point(bytes, offset)) return start;
  }
  return bytes.npos;
}

std::u32string to_utf32(std::string_view utf8) {
  std::u32string text;
  for (size_t offset = 0; offset < utf8.size();) text += read_code_point(utf8, offset).value_or(U'\uFFFD');
  return text;
}

std::string to_utf8(std::u32string_view text) {
  std::string utf8;
  for (const char32_t c : text) {
    utf8proc_uint8_t bytes[4];
    utf8.append(bytes, bytes + utf8proc_encode_char(static_cast<utf8proc_int32_t>(c), bytes));
  }
  return utf8;
}

std::u32string normalize(std::u32string_view text, NormalForm form) {
  const std::string utf8 = to_utf8(text);
  if (utf8.size() == text.size()) return std::u32string(text);
  const int options = UTF8PROC_STABLE | (form == NormalForm::kNfd ? UTF8PROC_DECOMPOSE : UTF8PROC_COMPOSE) |
                      (form == NormalForm::kNfkc ? UTF8PROC_COMPAT : 0);
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t length =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(utf8.data()), static_cast<utf8proc_ssize_t>(utf8.size()),
                   &result, static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<utf8proc_uint8_t, decltype(&std::free)> owner(result, std::free);
  if (length < 0) throw std::bad_alloc();  // The input is valid, which leaves no other cause.
  return to_utf32({reinterpret_cast<const char*>(result), static_cast<size_t>(length)});
}

std::string to_lower(std::string_view utf8) {
  std::u32string text = to_utf32(utf8);
  for (char32_t& c : text) c = utf8proc_tolower(static_cast<utf8proc_int32_t>(c));
  return to_utf8(text);
}

bool is_letter(char32_t c) { return is_in(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO); }
bool is_upper(char32_t c) { return is_in(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LU); }
bool is_lower(char32_t c) { return is_in(c, UTF8PROC_CATEGORY_LL, UTF8PROC_CATEGORY_LL); }
bool is_combining(char32_t c) { return is_in(c, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME); }
bool is_alphanumeric(char32_t c) { return is_in(c, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NO); }

bool is_listed(std::string_view word, std::string_view list) {
  for (size_t start = 0; start < list.size();) {
    const size_t end = std::min(list.find(' ', start), list.size());
    if (list.substr(start, end - start) == word) return true;
    start = end + 1;
  }
  return false;
}

}  // namespace headrace::speech

#include <fmt/core.h>
#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <memory>

#include "headrace/text.h"
#include "speech/text/unicode.h"

namespace headrace {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kRemedy = "Save it as UTF-8, or name its encoding (--encoding).";

size_t line_after(std::string_view utf8) { return 1 + std::count(utf8.begin(), utf8.end(), '\n'); }

[[noreturn]] void refuse(char byte, std::string_view utf8_before, const std::string& encoding) {
  throw Error(fmt::format("The text cannot be decoded as {}: byte 0x{:02X} on line {} is not valid there. {}", encoding,
                          static_cast<uint8_t>(byte), line_after(utf8_before), kRemedy));
}

std::string convert(std::string_view bytes, const std::string& encoding) {
  // A slash would ask iconv to skip what it cannot read.
  const iconv_t converter = iconv_open("UTF-8", encoding.find('/') == encoding.npos ? encoding.c_str() : "?!none");
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    throw Error(fmt::format(R"(There is no encoding called "{}". `iconv --list` shows the names.)", encoding));
  }
  const std::unique_ptr<void, int (*)(iconv_t)> owner(converter, iconv_close);
  std::string utf8;
  utf8.reserve(bytes.size());
  char* from = const_cast<char*>(bytes.data());
  size_t bytes_left = bytes.size();
  for (bool is_flushed = false; !is_flushed;) {
    char block[4096];
    char* to = block;
    size_t room = sizeof(block);
    is_flushed = bytes_left == 0;  // Some converters hold the last letter back, in case an accent follows.
    const bool has_failed =
        iconv(converter, is_flushed ? nullptr : &from, &bytes_left, &to, &room) == static_cast<size_t>(-1) &&
        errno != E2BIG;
    utf8.append(block, to);
    if (has_failed) refuse(*from, utf8, encoding);
  }
  // iconv lets numbers past U+10FFFF through.
  const size_t invalid = speech::find_invalid_utf8(utf8);
  if (invalid != utf8.npos) refuse(utf8[invalid], std::string_view(utf8).substr(0, invalid), encoding);
  return utf8;
}

// Code pages of other alphabets also decode as Windows-1252, but into whole words of accented letters.
bool is_mostly_non_ascii(std::string_view bytes) {
  size_t letters = 0, in_runs = 0, run = 0;
  for (const char c : bytes) {
    run = c & 0x80 ? run + 1 : 0;
    letters += run > 0 || speech::is_letter(c);
    in_runs += run >= 3;
  }
  return in_runs * 8 > letters;
}

bool is_mostly_utf8(std::string_view bytes) {
  size_t sound = 0, stray = 0;
  for (size_t offset = 0; offset < bytes.size();) {
    const std::optional<char32_t> c = speech::read_code_point(bytes, offset);
    sound += c >= U'\x80';
    stray += !c;
  }
  // A few pairs of Windows-1252, such as ß before a closing quote, are UTF-8 by chance.
  return sound * 4 >= stray;
}

std::string recognise(std::string_view bytes) {
  constexpr std::pair<std::string_view, const char*> kMarks[] = {{"\xEF\xBB\xBF", "UTF-8"},
                                                                 {"\xFF\xFE\0\0"sv, "UTF-32LE"},
                                                                 {"\0\0\xFE\xFF"sv, "UTF-32BE"},
                                                                 {"\xFF\xFE", "UTF-16LE"},
                                                                 {"\xFE\xFF", "UTF-16BE"}};
  for (const auto& [mark, encoding] : kMarks) {
    if (bytes.starts_with(mark)) return encoding;
  }
  // With no mark, UTF-16 shows in the zero halves of its spaces and Latin letters.
  size_t zeros[2] = {};
  for (size_t i = 0; i < bytes.size(); ++i) zeros[i % 2] += bytes[i] == 0;
  if (zeros[1] > 1 + bytes.size() / 32 + 8 * zeros[0]) return "UTF-16LE";
  if (zeros[0] > 1 + bytes.size() / 32 + 8 * zeros[1]) return "UTF-16BE";
  if (is_mostly_utf8(bytes)) return "UTF-8";
  if (is_mostly_non_ascii(bytes)) {
    throw Error(fmt::format("The text cannot be decoded: it is not UTF-8, UTF-16 or Windows-1252. {}", kRemedy));
  }
  return "Windows-1252";
}

void refuse_documents(std::string_view bytes) {
  constexpr std::pair<std::string_view, const char*> kSignatures[] = {
      {"%PDF-", "a PDF document"},
      {"{\\rtf", "an RTF document"},
      {"PK\x03\x04", "a ZIP archive, such as a .docx, .odt or .epub document"},
      {"\xD0\xCF\x11\xE0", "a Word document"},
      {"\x1F\x8B", "compressed with gzip"}};
  for (const auto& [signature, kind] : kSignatures) {
    if (bytes.starts_with(signature)) throw Error(fmt::format("The input is {}. Save it as plain text.", kind));
  }
}

}  // namespace

DecodedText decode_text(std::string_view bytes, const std::string& encoding) {
  refuse_documents(bytes);
  DecodedText text{.encoding = encoding.empty() ? recognise(bytes) : encoding};
  text.utf8 = convert(bytes, text.encoding);
  if (text.utf8.starts_with("\uFEFF")) text.utf8.erase(0, 3);
  // Zeros at the very end are padding, which some programs leave.
  text.utf8.erase(text.utf8.find_last_not_of('\0') + 1);
  if (const size_t zero = text.utf8.find('\0'); zero != text.utf8.npos) {
    throw Error(fmt::format("The input is not plain text: line {} holds a zero byte. {}",
                            line_after(std::string_view(text.utf8).substr(0, zero)), kRemedy));
  }
  return text;
}

}  // namespace headrace

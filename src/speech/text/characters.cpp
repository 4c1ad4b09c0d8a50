#include "speech/text/characters.h"

#include <utf8proc.h>

#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

constexpr std::pair<std::u32string_view, std::u32string_view> kSpellings[] = {
    {U"\n\r\v\f\u0085\u2028", U"\n"},
    {U"\u2029", U"\n\n"},
    {U"“”„‟«»「」『』〝〞", U"\""},
    {U"‘’‚‛‹›´`ʼ", U"'"},
    {U"[{【〈《⟨", U"("},
    {U"]}】〉》⟩", U")"},
    {U"‐‑‒–−", U"-"},
    {U"―⸺⸻•‣◦", U"—"},
    {U"。।॥۔։።", U". "},
    {U"、，،", U", "},
    {U"؟", U"?"},
    {U"؛", U";"},
    {U"⁄", U"/"},
    {U"_|\u200B", U" "},
    // Symbols that are read aloud or that NFKC would spoil.
    {U"°", U"°"},
    {U"℃", U"°C"},
    {U"℉", U"°F"},
    {U"№", U"#"},
    {U"º", U"º"},
    {U"ª", U"ª"},
    {U"…", U"…"},
};

bool is_emoji_part(char32_t c) { return (c >= 0xFE00 && c <= 0xFE0F) || (c >= 0xE0100 && c <= 0xE01EF) || c == 0x20E3; }

}  // namespace

void append_plain(char32_t c, std::u32string& text) {
  if (c < 0x80 && is_alphanumeric(c)) return text.push_back(c);
  for (const auto& [written, plain] : kSpellings) {
    if (is_one_of(c, written)) {
      text += plain;
      return;
    }
  }
  if (is_emoji_part(c)) return;
  const utf8proc_property_t& property = *utf8proc_get_property(static_cast<utf8proc_int32_t>(c));
  if (property.boundclass == UTF8PROC_BOUNDCLASS_EXTENDED_PICTOGRAPHIC) return text.push_back(' ');
  switch (property.category) {
    case UTF8PROC_CATEGORY_CF:
      // The joiners are part of the spelling in Persian and in Indic scripts.
      if ((c == 0x200C || c == 0x200D) && !text.empty() && text.back() >= 0x600 && is_alphanumeric(text.back())) {
        text += c;
      }
      return;
    case UTF8PROC_CATEGORY_CC:
    case UTF8PROC_CATEGORY_CN:
    case UTF8PROC_CATEGORY_CO:
    case UTF8PROC_CATEGORY_CS:
    case UTF8PROC_CATEGORY_SK:
    case UTF8PROC_CATEGORY_SO:
    case UTF8PROC_CATEGORY_ZS: return text.push_back(' ');
    case UTF8PROC_CATEGORY_NO: return text.push_back(c);  // NFKC would make 102 of 10².
    default: break;
  }
  const std::u32string compatible = normalize({&c, 1}, NormalForm::kNfkc);
  if (compatible == std::u32string_view(&c, 1)) return text.push_back(c);
  for (const char32_t part : compatible) append_plain(part, text);
}

}  // namespace headrace::speech

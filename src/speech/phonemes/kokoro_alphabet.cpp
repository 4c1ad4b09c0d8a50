#include "speech/phonemes/kokoro_alphabet.h"

#include <span>

#include "speech/phonemes/espeak.h"

namespace headrace::speech {
namespace {

struct Respelling {
  std::u32string_view ipa, kokoro;
};

constexpr Respelling kEverywhere[] = {{U"a^ɪ", U"I"}, {U"a^ʊ", U"W"}, {U"e^ɪ", U"A"}, {U"o^ʊ", U"O"},
                                      {U"ə^ʊ", U"Q"}, {U"ɔ^ɪ", U"Y"}, {U"d^ʒ", U"ʤ"}, {U"t^ʃ", U"ʧ"}};

constexpr Respelling kNotEnglish[] = {{U"d^z", U"ʣ"}, {U"t^s", U"ʦ"}, {U"s^s", U"S"}};

constexpr Respelling kEnglish[] = {
    {U"ə^l", U"ᵊl"},      {U"n\u0329", U"ᵊn"}, {U"l\u0329", U"ᵊl"}, {U"m\u0329", U"ᵊm"}, {U"ʔˌn\u0329", U"tn"},
    {U"ʔn\u0329", U"tn"}, {U"ʔ", U"t"},        {U"ɾ", U"T"},        {U"ɚɹ", U"əɹ"},      {U"ɚ", U"əɹ"},
    {U"ɐ", U"ə"},         {U"e", U"A"},        {U"o", U"ɔ"},        {U"r", U"ɹ"},        {U"x", U"k"},
    {U"ç", U"k"},         {U"ɬ", U"l"},        {U"ʲo", U"jɔ"},      {U"ʲo^ʊ", U"jO"},    {U"ʲə", U"jə"},
    {U"ʲə^ʊ", U"jQ"},     {U"ʲ", U""},         {U"\u0303", U""}};

constexpr Respelling kAmerican[] = {{U"ɜːɹ", U"ɜɹ"}, {U"ɜː", U"ɜɹ"}, {U"ɪ^ə", U"iə"}, {U"ɪə", U"iə"}, {U"ː", U""}};

constexpr Respelling kBritish[] = {{U"e^ə", U"ɛː"}, {U"i^ə", U"ɪə"}, {U"iə", U"ɪə"}};

}  // namespace

std::u32string to_kokoro_alphabet(std::u32string_view ipa, Accent accent) {
  using Table = std::span<const Respelling>;
  const Table tables[] = {kEverywhere, accent == Accent::kNotEnglish ? Table(kNotEnglish) : kEnglish,
                          accent == Accent::kAmerican  ? Table(kAmerican)
                          : accent == Accent::kBritish ? Table(kBritish)
                                                       : Table()};
  std::u32string phonemes;
  while (!ipa.empty()) {
    Respelling longest;
    for (const Table table : tables) {
      for (const Respelling& rule : table) {
        if (rule.ipa.size() > longest.ipa.size() && ipa.starts_with(rule.ipa)) longest = rule;
      }
    }
    if (longest.ipa.empty()) longest = {ipa.substr(0, 1), ipa.substr(0, ipa[0] != kTie)};
    phonemes += longest.kokoro;
    ipa.remove_prefix(longest.ipa.size());
  }
  return phonemes;
}

}  // namespace headrace::speech

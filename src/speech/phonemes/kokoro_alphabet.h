// Kokoro was trained on misaki's phonemes, which differ from espeak-ng's IPA: most visibly, a diphthong is one capital.
#pragma once

#include <string>
#include <string_view>

namespace headrace::speech {

enum class Accent { kAmerican, kBritish, kNotEnglish };

// `ipa` has espeak-ng's ties; the result has none.
std::u32string to_kokoro_alphabet(std::u32string_view ipa, Accent accent);

}  // namespace headrace::speech

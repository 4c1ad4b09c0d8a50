// Rewrites the numbers that espeak-ng would misread in English: money, years, times, dates, ranges, fractions, units
// and Roman numerals. Plain numbers stay digits, which it reads well.
#pragma once

#include "speech/text/sentences.h"

namespace headrace::speech {

void spell_english_numbers(Sentence& sentence);

}  // namespace headrace::speech

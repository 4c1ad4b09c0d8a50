#include "speech/text/abbreviations.h"

#include <span>

#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

enum Place { kBeforeName, kAfterName, kBeforeNumber, kInside, kAnywhere };

struct Entry {
  Place place;
  std::string_view written;  // A list. With its stop, each also matches in capitals.
  std::string_view spoken;   // Empty to leave it to espeak-ng.
  bool needs_stop = true;
};

// The first that fits is taken.
constexpr Entry kEnglish[] = {
    {kBeforeName, "Dr", "Doctor", false},
    {kBeforeName, "St", "Saint", false},
    {kBeforeName, "Mt", "Mount", false},
    {kBeforeName, "Ft", "Fort"},
    {kBeforeName, "Capt", "Captain"},
    {kBeforeName, "Col", "Colonel"},
    {kBeforeName, "Gen", "General"},
    {kBeforeName, "Gov", "Governor"},
    {kBeforeName, "Hon", "Honorable"},
    {kBeforeName, "Lt Lieut", "Lieutenant"},
    {kBeforeName, "Maj", "Major"},
    {kBeforeName, "Rep", "Representative"},
    {kBeforeName, "Rev", "Reverend"},
    {kBeforeName, "Sen", "Senator"},
    {kBeforeName, "Sgt", "Sergeant"},
    {kBeforeName, "v", "versus"},
    {kInside, "Mr", "Mister", false},
    {kInside, "Mrs", "Missus", false},
    {kBeforeName, "Ms", "Miz", false},
    {kInside, "Messrs", "Messers"},
    {kInside, "Prof", "Professor", false},
    {kInside, "vs", "versus", false},
    {kInside, "e.g E.g", "for example"},
    {kInside, "i.e I.e", "that is"},
    {kInside, "cf Cf", "compare"},
    {kInside, "viz", "namely"},
    {kInside, "approx Approx", "approximately"},
    {kBeforeNumber, "No no", "number"},
    {kBeforeNumber, "Nos nos", "numbers"},
    {kBeforeNumber, "p", "page"},
    {kBeforeNumber, "pp", "pages"},
    {kBeforeNumber, "c ca", "circa"},
    {kBeforeNumber, "Ch ch Chap chap", "chapter"},
    {kBeforeNumber, "Eq eq", "equation"},
    {kBeforeNumber, "Fig fig", "figure"},
    {kBeforeNumber, "Sec", "section"},
    {kBeforeNumber, "Vol vol", "volume"},
    {kBeforeNumber, "Jan", "January"},
    {kAnywhere, "Feb", "February"},
    {kAnywhere, "Mar", "March"},
    {kAnywhere, "Apr", "April"},
    {kBeforeNumber, "Jun", "June"},
    {kAnywhere, "Jul", "July"},
    {kAnywhere, "Aug", "August"},
    {kAnywhere, "Sep Sept", "September"},
    {kAnywhere, "Oct", "October"},
    {kAnywhere, "Nov", "November"},
    {kAnywhere, "Dec", "December"},
    {kAnywhere, "Ave", "Avenue"},
    {kAnywhere, "Blvd", "Boulevard"},
    {kAnywhere, "Rd", "Road"},
    {kAfterName, "St", "Street"},
    {kAfterName, "Dr", "Drive"},
    {kInside, "Dr", "Doctor"},
    {kInside, "St", "Saint"},
    {kAnywhere, "Bros", "Brothers"},
    {kAnywhere, "Co", "Company"},
    {kAnywhere, "Corp", "Corporation"},
    {kAnywhere, "Dept dept", "department"},
    {kAnywhere, "Inc", "Incorporated"},
    {kAnywhere, "Ltd", "Limited"},
    {kAnywhere, "Jr", "Junior", false},
    {kAnywhere, "Sr", "Senior", false},
    {kAnywhere, "Ph.D", "PhD"},
    {kAnywhere, "etc", "et cetera"},
    {kAnywhere, "al ft lb lbs oz", ""},
};

constexpr Entry kGerman[] = {
    {kInside, "Dr", "Doktor"},
    {kInside, "Prof", "Professor"},
    {kBeforeName, "Hr", "Herr"},
    {kBeforeName, "Fr", "Frau"},
    {kBeforeName, "St", "Sankt"},
    {kInside, "Nr", "Nummer"},
    {kInside, "z.B Z.B", "zum Beispiel"},
    {kInside, "d.h D.h", "das heißt"},
    {kInside, "u.a", "unter anderem"},
    {kInside, "bzw", "beziehungsweise"},
    {kInside, "ca Ca", "zirka"},
    {kInside, "evtl", "eventuell"},
    {kInside, "ggf", "gegebenenfalls"},
    {kInside, "inkl", "inklusive"},
    {kInside, "vgl Vgl", "vergleiche"},
    {kAnywhere, "usw", "und so weiter"},
    {kAnywhere, "etc", "et cetera"},
    {kAnywhere, "Str", "Straße"},
    {kAnywhere, "Mio", "Millionen"},
    {kAnywhere, "Mrd", "Milliarden"},
};

constexpr Entry kOther[] = {{kBeforeName, "Dr Dra Dott Prof Sr Sra Srta Sig Mme Mlle MM St Ste", ""}};

// Words that begin sentences and are hardly ever names.
bool is_opener(std::string_view word, Language language) {
  word = word.substr(0, word.find('\''));
  if (language == Language::kGerman) {
    return is_listed(word, "Aber Als Am Auch Da Dann Das Der Die Doch Du Ein Eine Er Es Ich Im In Sie Und Wenn Wir");
  }
  return is_listed(word,
                   "A After All An And As At Before But By Do Each For From He Her Here His How However I If In It Its "
                   "Many Most My No Not Now On One Our Please She So Some That The Their Then There These They This "
                   "Those To We What When Where While Who Why With Yes Yet You Your");
}

bool is_initial(std::string_view word) {
  const std::u32string letters = to_utf32(word);
  return letters.size() == 1 && (is_upper(letters[0]) || is_lower(letters[0]));
}

// As in U.S.A and p.m, whose last stop has been taken off.
bool is_initials(std::string_view word) {
  const size_t stop = word.find('.');
  return is_initial(word.substr(0, stop)) && (stop == word.npos || is_initials(word.substr(stop + 1)));
}

std::span<const Entry> entries_of(Language language) {
  if (language == Language::kEnglish) return kEnglish;
  if (language == Language::kGerman) return kGerman;
  return kOther;
}

}  // namespace

Language language_of(std::string_view espeak_voice) {
  espeak_voice.remove_prefix(espeak_voice.rfind('/') + 1);
  const std::string code = to_lower(espeak_voice.substr(0, espeak_voice.find_first_of("-+")));
  return code == "en" ? Language::kEnglish : code == "de" ? Language::kGerman : Language::kOther;
}

std::optional<Abbreviation> read_abbreviation(std::string_view word, const Neighbours& around, Language language) {
  const bool next_is_initial = around.next_has_stop && is_initial(around.next);
  const bool next_opens = around.next.empty() || (is_opener(around.next, language) && !next_is_initial);
  const bool ends_sentence = around.has_stop && next_opens && !around.mark_follows;
  const char32_t next_letter = around.mark_follows ? 0 : first_code_point(around.next);
  const char32_t previous_letter = first_code_point(around.previous);
  const bool is_name_next = is_upper(next_letter) && !next_opens;
  const std::string capitalised = word.size() > 1 && around.has_stop && !is_lower(word.back())
                                      ? word[0] + to_lower(word.substr(1))
                                      : std::string(word);

  if (word == "no" && is_listed(around.previous, "answered is or replied said say says was")) return std::nullopt;
  for (const Entry& entry : entries_of(language)) {
    const bool is_title = entry.place == kBeforeName || entry.place == kInside;
    if (entry.needs_stop && !around.has_stop) continue;
    if (!is_listed(word, entry.written) && !(is_title && is_listed(capitalised, entry.written))) continue;
    if (entry.place == kBeforeName && !is_name_next) continue;
    if (entry.place == kAfterName && !is_upper(previous_letter) && !is_digit(previous_letter)) continue;
    if (entry.place == kBeforeNumber && !is_digit(next_letter)) continue;
    return Abbreviation{std::string(entry.spoken.empty() ? word : entry.spoken),
                        ends_sentence && (!is_title || around.next.empty())};
  }
  if (!around.has_stop) return std::nullopt;
  // After a word in lower case, "I." is the pronoun.
  if (word == "I" && is_lower(previous_letter) && !next_is_initial) return std::nullopt;
  const bool is_ordinal =
      language == Language::kGerman && word.size() <= 2 && is_digit(word[0]) && is_digit(word.back());
  // The stop stays, or espeak-ng would read the initial A as the article.
  if (is_initials(word) || is_ordinal) return Abbreviation{std::string(word) + '.', ends_sentence};
  return std::nullopt;
}

}  // namespace headrace::speech

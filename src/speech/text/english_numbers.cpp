#include "speech/text/english_numbers.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

using Text = std::string_view;
using Reading = std::optional<std::string>;

// More digits than this are a code, not an amount.
constexpr size_t kLongestAmount = 15;

struct Noun {
  Text written, one, many;
  Text one_part, many_parts;  // Hundredths of a currency.
};

constexpr Noun kCurrencies[] = {{"$", "dollar", "dollars", "cent", "cents"},
                                {"£", "pound", "pounds", "penny", "pence"},
                                {"€", "euro", "euros", "cent", "cents"},
                                {"₹", "rupee", "rupees", "paisa", "paise"},
                                {"¥", "yen", "yen"}};

constexpr Noun kUnits[] = {{"km", "kilometer", "kilometers"},
                           {"cm", "centimeter", "centimeters"},
                           {"mm", "millimeter", "millimeters"},
                           {"μm", "micrometer", "micrometers"},
                           {"m²", "square meter", "square meters"},
                           {"km²", "square kilometer", "square kilometers"},
                           {"m³", "cubic meter", "cubic meters"},
                           {"kg", "kilogram", "kilograms"},
                           {"mg", "milligram", "milligrams"},
                           {"ml mL", "milliliter", "milliliters"},
                           {"ft", "foot", "feet"},
                           {"lb lbs", "pound", "pounds"},
                           {"oz", "ounce", "ounces"},
                           {"mph", "mile per hour", "miles per hour"},
                           {"km/h", "kilometer per hour", "kilometers per hour"},
                           {"°C", "degree Celsius", "degrees Celsius"},
                           {"°F", "degree Fahrenheit", "degrees Fahrenheit"},
                           {"MB", "megabyte", "megabytes"},
                           {"GB", "gigabyte", "gigabytes"},
                           {"ms", "millisecond", "milliseconds"},
                           {"am AM", "A.M.", "A.M."},
                           {"¢", "cent", "cents"},
                           {"$", "dollar", "dollars"},
                           {"€", "euro", "euros"}};

constexpr std::pair<Text, Text> kScales[] = {{"k K thousand", "thousand"},
                                             {"m M million", "million"},
                                             {"b B bn billion", "billion"},
                                             {"tn trillion", "trillion"}};

constexpr Text kMonths[] = {"January", "February", "March",     "April",   "May",      "June",
                            "July",    "August",   "September", "October", "November", "December"};

bool is_digits(Text text) { return !text.empty() && std::all_of(text.begin(), text.end(), is_digit); }
bool has_digit(Text text) { return std::any_of(text.begin(), text.end(), is_digit); }

// Whether `text` is `shape` with a digit for each 0.
bool has_shape(Text text, Text shape) {
  return std::equal(text.begin(), text.end(), shape.begin(), shape.end(),
                    [](char c, char wanted) { return wanted == '0' ? is_digit(c) : c == wanted; });
}

// -1 unless it is a few digits.
int value_of(Text text) { return is_digits(text) && text.size() < 9 ? std::stoi(std::string(text)) : -1; }

std::string digit_by_digit(Text text) {
  std::string spoken;
  for (const char c : text) {
    if (is_digit(c)) spoken += {c, ' '};
  }
  return spoken.substr(0, spoken.size() - 1);
}

std::string ordinal(int number) {
  const int last = number % 100 / 10 == 1 ? 0 : number % 10;
  return fmt::format("{}{}", number, last == 1 ? "st" : last == 2 ? "nd" : last == 3 ? "rd" : "th");
}

const Noun* find_unit(Text written) {
  const auto unit =
      std::find_if(std::begin(kUnits), std::end(kUnits), [&](const Noun& u) { return is_listed(written, u.written); });
  return unit == std::end(kUnits) ? nullptr : unit;
}

Text find_scale(Text written) {
  for (const auto& [forms, scale] : kScales) {
    if (is_listed(written, forms)) return scale;
  }
  return {};
}

struct Amount {
  std::string whole;  // Without its commas.
  Text fraction;
  Text suffix;

  bool is_one() const { return whole == "1" && fraction.empty(); }
  std::string spoken() const {
    const std::string start = whole.size() > kLongestAmount ? digit_by_digit(whole) : whole;
    return fraction.empty() ? start
                            : fmt::format("{}{}point {}", start, start.empty() ? "" : " ", digit_by_digit(fraction));
  }
};

std::optional<Amount> parse_amount(Text text) {
  const auto take_digits = [&] {
    const Text digits = text.substr(0, text.find_first_not_of("0123456789"));
    text.remove_prefix(digits.size());
    return digits;
  };
  Amount amount{std::string(take_digits())};
  while (!amount.whole.empty() && has_shape(text.substr(0, 4), ",000") && !is_digits(text.substr(4, 1))) {
    text.remove_prefix(1);
    amount.whole += take_digits();
  }
  if (has_shape(text.substr(0, 2), ".0")) {
    text.remove_prefix(1);
    amount.fraction = take_digits();
  }
  amount.suffix = text;
  if ((amount.whole.empty() && amount.fraction.empty()) || has_digit(text)) return std::nullopt;
  return amount;
}

// The word after a number, which a rule empties if it has used it.
using NextWord = std::string;

Reading read_money(Text written, NextWord& next) {
  std::string plain(written.substr(written.starts_with("US$") ? 2 : 0));
  // A comma before the last two digits is a decimal one.
  if (plain.size() > 3 && has_shape(Text(plain).substr(plain.size() - 3), ",00")) plain[plain.size() - 3] = '.';
  const Text text = plain;
  for (const Noun& currency : kCurrencies) {
    if (!text.starts_with(currency.written)) continue;
    const std::optional<Amount> amount = parse_amount(text.substr(currency.written.size()));
    if (!amount) break;
    Text scale = find_scale(amount->suffix);
    const Text suffix = scale.empty() ? amount->suffix : "";
    if (amount->suffix.empty() && next.size() > 2 && !(scale = find_scale(next)).empty()) next.clear();
    if (!scale.empty()) return fmt::format("{} {} {}", amount->spoken(), scale, currency.many);
    if (amount->fraction.size() != 2 || currency.one_part.empty()) {
      return fmt::format("{} {}{}", amount->spoken(), amount->is_one() ? currency.one : currency.many, suffix);
    }
    const int parts = value_of(amount->fraction);
    const std::string large = fmt::format("{} {}", amount->whole, amount->whole == "1" ? currency.one : currency.many);
    const std::string small = fmt::format("{} {}", parts, parts == 1 ? currency.one_part : currency.many_parts);
    if (parts > 0 && (amount->whole.empty() || amount->whole == "0")) return small + std::string(suffix);
    return (parts == 0 ? large : large + " and " + small) + std::string(suffix);
  }
  return std::nullopt;
}

Reading read_year(Text text) {
  const int year = text.size() == 4 ? value_of(text) : -1;
  if (year < 1100 || year > 2099 || (year >= 2000 && year < 2010)) return std::nullopt;
  if (year % 100 == 0) return fmt::format("{} hundred", year / 100);
  return fmt::format("{} {}{}", year / 100, year % 100 < 10 ? "oh " : "", year % 100);
}

Reading read_decade(Text text) {
  constexpr Text kTens[] = {"hundreds", "tens",    "twenties",  "thirties", "forties",
                            "fifties",  "sixties", "seventies", "eighties", "nineties"};
  if (!text.ends_with("0s") && !text.ends_with("0's")) return std::nullopt;
  const Text digits = text.substr(0, text.rfind('0') + 1);
  const int year = value_of(digits);
  if (year == 2000) return "2 thousands";
  if (digits.size() == 2 && year > 0) return std::string(kTens[year / 10]);
  if (digits.size() == 4 && year >= 1100) return fmt::format("{} {}", year / 100, kTens[year % 100 / 10]);
  return std::nullopt;
}

Reading read_time(Text text, NextWord& next) {
  const size_t colon = text.find(':');
  if (colon > 2) return std::nullopt;
  const int hours = value_of(text.substr(0, colon)), minutes = value_of(text.substr(colon + 1, 2));
  if (hours < 0 || hours > 24 || minutes < 0 || minutes > 59 || text.size() < colon + 3) return std::nullopt;
  constexpr Text kHalves = "am pm a.m. p.m.";
  std::string half = to_lower(text.substr(colon + 3));
  if (half.empty() && is_listed(to_lower(next), kHalves)) half = to_lower(std::exchange(next, {}));
  if (!half.empty() && !is_listed(half, kHalves) && !is_listed(half + '.', kHalves)) return std::nullopt;
  const Text ending = half.empty() ? "" : half[0] == 'a' ? " A.M." : " P.M.";
  if (minutes > 0) return fmt::format("{} {}{}{}", hours, minutes < 10 ? "oh " : "", minutes, ending);
  return fmt::format("{}{}", hours, !half.empty() ? ending : hours > 12 ? " hundred" : " o'clock");
}

Reading read_fraction(Text text) {
  if (!has_shape(text, "0/0") || text[0] == '0' || text[0] >= text[2]) return std::nullopt;
  constexpr Text kParts[] = {"half", "third", "quarter", "fifth", "sixth", "seventh", "eighth", "ninth"};
  return fmt::format("{} {}{}", text[0], kParts[text[2] - '2'], text[0] == '1' ? "" : "s");
}

// Two numbers with a sign between them: a ratio, a height or a power of ten.
Reading read_pair(Text text) {
  const size_t sign = text.find_first_of(":'e");
  if (sign == text.npos) return std::nullopt;
  const std::optional<Amount> left = parse_amount(text.substr(0, sign));
  Text right = text.substr(sign + 1);
  const bool is_negative = text[sign] == 'e' && right.starts_with('-');
  right.remove_prefix(is_negative);
  if (!left || !left->suffix.empty() || !is_digits(right)) return std::nullopt;
  const Text between = text[sign] == ':' ? "to" : text[sign] == 'e' ? "times 10 to the" : "foot";
  return fmt::format("{} {} {}{}", left->spoken(), between, is_negative ? "minus " : "", right);
}

Reading read_quantity(Text text, NextWord& next) {
  const std::optional<Amount> amount = parse_amount(text);
  if (!amount) return std::nullopt;
  if (const Noun* unit = find_unit(amount->suffix.empty() ? next : amount->suffix)) {
    if (amount->suffix.empty()) next.clear();
    return fmt::format("{} {}", amount->spoken(), amount->is_one() ? unit->one : unit->many);
  }
  if (Reading year = read_year(text)) return year;
  if (amount->suffix == "th" && amount->whole.size() > 3 && amount->whole.ends_with("000")) {
    const bool is_millions = amount->whole.size() > 6 && amount->whole.ends_with("000000");
    const std::string count = amount->whole.substr(0, amount->whole.size() - (is_millions ? 6 : 3));
    return count + (is_millions ? " millionth" : " thousandth");
  }
  if (const Reading fraction = is_digits(text) ? read_fraction(next) : std::nullopt) {
    return fmt::format("{} and {}", text, std::exchange(next, {}) == "1/2" ? "a half" : *fraction);
  }
  if (is_listed(amount->suffix, "½ ¼ ¾ ⅓ ⅔")) return fmt::format("{} and {}", amount->spoken(), amount->suffix);
  if (is_listed(amount->suffix, "² ³")) return amount->spoken() + (amount->suffix == "²" ? " squared" : " cubed");
  return amount->spoken() + std::string(amount->suffix);
}

// One number, with no hyphen in it.
Reading read_number(Text text, NextWord& next) {
  if (text.starts_with('#') && is_digits(text.substr(1))) return fmt::format("number {}", text.substr(1));
  if (Reading money = read_money(text, next)) return money;
  if (Reading time = read_time(text, next)) return time;
  if (Reading decade = read_decade(text)) return decade;
  if (Reading fraction = read_fraction(text)) return fraction;
  if (Reading pair = read_pair(text)) return pair;
  return read_quantity(text, next);
}

Reading read_date(Text text) {
  if (!has_shape(text, "0000-00-00")) return std::nullopt;
  const int month = value_of(text.substr(5, 2)), day = value_of(text.substr(8));
  if (month < 1 || month > 12 || day < 1 || day > 31) return std::nullopt;
  const Text year = text.substr(0, 4);
  return fmt::format("{} {} {}", kMonths[month - 1], ordinal(day), read_year(year).value_or(std::string(year)));
}

// Only the numbers, since the order of day and month depends on the writer.
Reading read_slashed_date(Text text) {
  const size_t first = text.find('/'), last = text.rfind('/');
  if (first == last) return std::nullopt;
  const int one = value_of(text.substr(0, first)), two = value_of(text.substr(first + 1, last - first - 1));
  const Text year = text.substr(last + 1);
  if (std::min(one, two) < 1 || std::max(one, two) > 31 || !is_digits(year)) return std::nullopt;
  return fmt::format("{} {} {}", one, two, read_year(year).value_or(std::string(year)));
}

std::string read_word(Text word, NextWord& next) {
  if (is_one_of(word[0], U"~<>") && word.size() > 1) {
    return (word[0] == '~' ? "about " : word[0] == '<' ? "less than " : "more than ") + read_word(word.substr(1), next);
  }
  if (Reading date = read_date(word)) return *date;
  if (Reading date = read_slashed_date(word)) return *date;
  if (Reading power = word.find("e-") == word.npos ? std::nullopt : read_pair(word)) return *power;
  const auto hyphens = std::count(word.begin(), word.end(), '-');
  const bool is_code = word.find_first_not_of("+-0123456789") == word.npos && hyphens > 1;
  if (is_code || has_shape(word, "000-0000")) return digit_by_digit(word);

  std::string spoken = word.starts_with('-') ? "minus " : "";
  word.remove_prefix(word.starts_with('-'));
  NextWord none;
  for (bool follows_number = false, is_first = true;; is_first = false) {
    const size_t hyphen = word.find('-');
    const Text part = word.substr(0, hyphen);
    const Reading number = read_number(part, hyphen == word.npos ? next : none);
    if (!is_first) spoken += follows_number && number ? " to " : " ";
    spoken += number.value_or(std::string(part));
    if (hyphen == word.npos) return spoken;
    follows_number = number.has_value();
    word.remove_prefix(hyphen + 1);
  }
}

// From II to XXXIX, where espeak-ng would say "Roman" first. A single letter is more often a word or an initial.
int roman_value(Text word) {
  constexpr Text kOnes[] = {"", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"};
  const size_t tens = std::min(word.find_first_not_of('X'), word.size());
  const auto ones = std::find(std::begin(kOnes), std::end(kOnes), word.substr(tens));
  return tens > 3 || ones == std::end(kOnes) ? 0 : static_cast<int>(10 * tens + (ones - kOnes));
}

Reading read_roman(Text word, Text previous) {
  const int value = roman_value(word.substr(0, word.ends_with('.') ? word.size() - 1 : word.size()));
  if (value == 0) return std::nullopt;
  const bool is_single = word.size() == 1 || word[1] == '.';
  const bool counts =
      is_listed(to_lower(previous), "act appendix book chapter part phase scene section type volume war");
  if (counts && (!is_single || is_upper(previous[0]))) return std::to_string(value);
  if (is_single) return std::nullopt;
  return is_upper(first_code_point(previous)) ? "the " + ordinal(value) : std::to_string(value);
}

// What only the tokens after the one at `i` show.
void read_across_tokens(Sentence& sentence, size_t i) {
  const auto word_at = [&](size_t at) { return at < sentence.size() ? Text(sentence[at].word) : Text(); };
  const auto mark_at = [&](size_t at) { return at < sentence.size() ? sentence[at].mark : 0; };
  std::string& word = sentence[i].word;
  if (word == "<" || word == ">") word = word == "<" ? "less than" : "greater than";
  if (!is_digits(word) || word.size() > 3) return;
  if (mark_at(i + 1) == ')' && has_shape(word_at(i + 2), "000-0000")) {
    word = digit_by_digit(word);
  } else if (mark_at(i + 1) == U'—' && is_digits(word_at(i + 2))) {
    const bool ends_there = word_at(i + 3).empty() && value_of(word) > value_of(word_at(i + 2));
    if (ends_there || word_at(i + 3) == "=") sentence[i + 1] = {.word = "minus"};
  } else if (word_at(i + 1).starts_with('0') || (word.size() < 3 && has_shape(word_at(i + 2), "000"))) {
    // Thousands set apart by spaces. Anything less clear could be two numbers, as in "2 500 gram bags".
    for (size_t at = i + 1; has_shape(word_at(at), "000"); ++at) word += ',' + std::exchange(sentence[at].word, {});
  }
}

void drop_used_words(Sentence& sentence) {
  std::erase_if(sentence, [](const Token& token) { return !token.mark && token.word.empty(); });
}

}  // namespace

void spell_english_numbers(Sentence& sentence) {
  for (size_t i = 0; i < sentence.size(); ++i) read_across_tokens(sentence, i);
  drop_used_words(sentence);
  for (size_t i = 0; i < sentence.size(); ++i) {
    std::string& word = sentence[i].word;
    if (word.empty()) continue;
    const Text previous = i > 0 ? Text(sentence[i - 1].word) : Text();
    const bool is_day = std::find(std::begin(kMonths), std::end(kMonths), previous) != std::end(kMonths) &&
                        value_of(word) >= 1 && value_of(word) <= 31;
    NextWord none;
    if (is_day) {
      word = ordinal(value_of(word));
    } else if (has_digit(word)) {
      word = read_word(word, i + 1 < sentence.size() ? sentence[i + 1].word : none);
    } else if (Reading roman = read_roman(word, previous)) {
      word = *roman;
    }
  }
  drop_used_words(sentence);
}

}  // namespace headrace::speech

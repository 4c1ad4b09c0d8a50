#include "speech/reader.h"

#include <fmt/core.h>

#include <algorithm>

#include "speech/phonemes/pieces.h"
#include "speech/text/english_numbers.h"
#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

bool is_word(const Token& token) { return !token.mark; }

// Quotes and brackets do not, so that the words on either side still shape each other: a "cat" is not A, "cat".
bool ends_clause(const Token& token) {
  return is_one_of(token.mark, kPauseMarks) || is_one_of(token.mark, kFinalMarks);
}

Sentence with_marks_of(const Family& family, const Sentence& sentence) {
  const auto last_marks = std::find_if(sentence.rbegin(), sentence.rend(), is_word).base();
  Sentence known;
  for (auto token = sentence.begin(); token != sentence.end(); ++token) {
    if (is_word(*token)) {
      known.push_back(*token);
    } else if (const char32_t mark = family.mark_for(token->mark, token >= last_marks)) {
      // A comma adds nothing at the start or beside another pause, where one that stands for a bracket may fall.
      if (mark == ',' && (known.empty() || (token->mark != ',' && ends_clause(known.back())))) continue;
      if (!known.empty() && known.back().mark == ',' && ends_clause({.mark = mark})) known.pop_back();
      known.push_back({.mark = mark});
    }
  }
  return known;
}

// Makes one token of each run of words.
Sentence join_words(const Sentence& sentence) {
  Sentence joined;
  for (const Token& token : sentence) {
    if (is_word(token) && !joined.empty() && is_word(joined.back())) {
      joined.back().word += ' ' + token.word;
    } else {
      joined.push_back(token);
    }
  }
  return joined;
}

// espeak-ng 1.51 has no IPA for the vowel of the German "durch", and prints question marks for what it lacks.
std::u32string without_unknowns(std::u32string ipa, Language language) {
  for (size_t at; language == Language::kGerman && (at = ipa.find(U"??")) != ipa.npos;) ipa.replace(at, 2, U"ʊɐ");
  std::erase(ipa, U'?');
  return ipa;
}

}  // namespace

Pronouncer::Pronouncer(const std::string& voice, const VoiceOptions& options)
    : files_(find_voice(voice, options.speaker)),
      family_(files_.is_kokoro() ? open_kokoro(files_, options) : open_piper(files_, options)),
      espeak_(family_->language) {}

// Replaces each token's words by their phonemes.
void Pronouncer::pronounce_clause(std::span<Token> clause) {
  std::vector<std::string> phrases;
  for (const Token& token : clause) {
    if (is_word(token)) phrases.push_back(token.word);
  }
  const std::vector<std::u32string> answers = espeak_.read_clause(phrases);
  auto answer = answers.begin();
  for (Token& token : clause) {
    if (is_word(token)) token.word = to_utf8(family_->spell(without_unknowns(*answer++, language())));
  }
}

std::u32string Pronouncer::pronounce(Sentence sentence) {
  if (language() == Language::kEnglish) spell_english_numbers(sentence);
  sentence = join_words(with_marks_of(*family_, sentence));
  for (auto start = sentence.begin(); start != sentence.end();) {
    const auto end = std::find_if(start, sentence.end(), ends_clause);
    pronounce_clause({start, end});
    start = std::find_if_not(end, sentence.end(), ends_clause);
  }

  std::u32string phonemes;
  bool has_sound = false;
  const auto append = [&](char32_t c) {
    const bool wants_no_space = phonemes.empty() || phonemes.back() == ' ' || is_one_of(phonemes.back(), kOpeningMarks);
    if (c != ' ' || !wants_no_space) phonemes += c;
  };
  const auto trim = [&] { phonemes.erase(phonemes.find_last_not_of(' ') + 1); };
  for (const Token& token : sentence) {
    if (is_word(token) || is_one_of(token.mark, kOpeningMarks)) {
      append(' ');
    } else {
      trim();
    }
    for (const char32_t c : token.mark ? std::u32string{token.mark} : to_utf32(token.word)) append(c);
    has_sound |= token.word.find_first_not_of(' ') != token.word.npos;
  }
  trim();
  return has_sound ? phonemes : U"";
}

Reader::Reader(Pronouncer& pronouncer, std::string_view utf8)
    : pronouncer_(pronouncer), text_bytes_(utf8.size()), sentences_(utf8, pronouncer.language()) {
  if (const size_t offset = find_invalid_utf8(utf8); offset != utf8.npos) {
    throw Error(fmt::format("The text is not UTF-8: byte 0x{:02X} on line {} is not valid there. Decode it first.",
                            static_cast<uint8_t>(utf8[offset]),
                            1 + std::count(utf8.begin(), utf8.begin() + offset, '\n')));
  }
  read_sentence();
  if (!pieces_.empty()) return;
  throw Error(utf8.find_first_not_of(" \t\r\n") == utf8.npos
                  ? "The text is empty, so there is nothing to speak."
                  : "The text has no words, only punctuation or symbols, so there is nothing to speak.");
}

void Reader::read_sentence() {
  while (pieces_.empty()) {
    const size_t start = sentences_.offset();
    std::optional<Sentence> sentence = sentences_.next();
    if (!sentence) return;
    std::vector<std::u32string> pieces = cut_into_pieces(pronouncer_.pronounce(std::move(*sentence)));
    for (size_t i = 0; i < pieces.size(); ++i) {
      const size_t end = start + (sentences_.offset() - start) * (i + 1) / pieces.size();
      pieces_.push_back({std::move(pieces[i]), i == 0, static_cast<double>(end) / static_cast<double>(text_bytes_)});
    }
  }
}

std::optional<Piece> Reader::next() {
  read_sentence();
  if (pieces_.empty()) return std::nullopt;
  Piece piece = std::move(pieces_.front());
  pieces_.pop_front();
  return piece;
}

}  // namespace headrace::speech

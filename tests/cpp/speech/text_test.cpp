#include "headrace/text.h"

#include <gmock/gmock.h>

#include <random>

#include "speech/phonemes/espeak.h"
#include "speech/phonemes/kokoro_alphabet.h"
#include "speech/phonemes/pieces.h"
#include "speech/text/english_numbers.h"
#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

using namespace std::string_literals;
using Cases = std::initializer_list<std::pair<std::string, std::string>>;

template <class Function>
std::string error_of(Function function) {
  try {
    function();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::vector<Sentence> split(std::string_view text, Language language) {
  std::vector<Sentence> sentences;
  SentenceSplitter splitter(text, language);
  while (std::optional<Sentence> sentence = splitter.next()) {
    if (language == Language::kEnglish) spell_english_numbers(*sentence);
    sentences.push_back(*sentence);
  }
  return sentences;
}

// The tokens with spaces between them, and a bar between sentences.
std::string read(std::string_view text, Language language = Language::kEnglish) {
  std::string shown;
  for (const Sentence& sentence : split(text, language)) {
    if (!shown.empty()) shown += " |";
    for (const Token& token : sentence) shown += ' ' + (token.mark ? to_utf8({&token.mark, 1}) : token.word);
  }
  return shown.erase(0, 1);
}

void expect_readings(Cases cases, Language language = Language::kEnglish) {
  for (const auto& [text, reading] : cases) EXPECT_EQ(read(text, language), reading) << text;
}

TEST(Decode, RecognisesWhatEditorsSave) {
  for (const auto& [bytes, encoding] : Cases{{"Grüße", "UTF-8"},
                                             {"\xEF\xBB\xBFGrüße", "UTF-8"},
                                             {"Grüße\0"s, "UTF-8"},
                                             {"Gr\374\337e", "Windows-1252"},
                                             {"\xFF\xFEG\0r\0\xFC\0\xDF\0e\0"s, "UTF-16LE"},
                                             {"\xFE\xFF\0G\0r\0\xFC\0\xDF\0e"s, "UTF-16BE"},
                                             {"G\0r\0\xFC\0\xDF\0e\0"s, "UTF-16LE"},
                                             {"\0G\0r\0\xFC\0\xDF\0e"s, "UTF-16BE"},
                                             {"\xFF\xFE\0\0G\0\0\0r\0\0\0\xFC\0\0\0\xDF\0\0\0e\0\0\0"s, "UTF-32LE"}}) {
    const DecodedText text = decode_text(bytes);
    EXPECT_EQ(text.utf8, "Grüße") << encoding;
    EXPECT_EQ(text.encoding, encoding);
  }
  EXPECT_EQ(decode_text("\x93Hi\x94 \x97 5\x80").utf8, "“Hi” — 5€");
  EXPECT_EQ(decode_text("\xEC\xE8\xF0", "CP1251").utf8, "мир");
  EXPECT_EQ(decode_text("").utf8, "");
}

TEST(Decode, NamesWhatItCannotRead) {
  for (const auto& [bytes, cause] : Cases{{"Grüße\nund \xFF mehr", "UTF-8: byte 0xFF on line 2"},
                                          {"Grüße \xC3", "byte 0xC3 on line 1"},
                                          {"one\ntwo\nthr\x81", "byte 0x81 on line 3"},
                                          {"\xFF\xFEG\0r"s, "UTF-16LE"},
                                          {"\xEF\xF0\xE8\xE2\xE5\xF2 \xEC\xE8\xF0", "not UTF-8, UTF-16 or"},
                                          {"ab\ncd\0\0\1\2"s, "line 2 holds a zero byte"},
                                          {"%PDF-1.7", "PDF"},
                                          {"{\\rtf1 Hello}", "RTF"},
                                          {"PK\x03\x04", ".docx"}}) {
    const std::string& input = bytes;
    EXPECT_THAT(error_of([&] { decode_text(input); }), testing::HasSubstr(cause));
  }
  for (const char* encoding : {"klingon", "UTF-8//IGNORE"}) {
    EXPECT_THAT(error_of([&] { decode_text("a", encoding); }), testing::HasSubstr("no encoding called"));
  }
}

TEST(Sentences, EndWhereAReaderStops) {
  expect_readings({{"One. Two!  Three? Four", "One . | Two ! | Three ? | Four"},
                   {"\"Go.\" He went. (Far.) Yes", "“ Go . ” | He went . | ( Far . ) | Yes"},
                   {"\"Why?\" she asked.", "“ Why ? ” she asked ."},
                   {"Well... maybe. Or . . . not", "Well … maybe . | Or … not"},
                   {"What?!!! No.", "What ? ! | No ."},
                   {"no capitals. still two.", "no capitals . | still two ."},
                   {"It ended.Then it began.", "It ended . | Then it began ."},
                   {"See example.com now.", "See example.com now ."},
                   {"A Heading\n\nThe text", "A Heading | The text"},
                   {"¿Qué? ¡Sí!", "¿ Qué ? | ¡ Sí !"},
                   {"一。二。", "一 . | 二 ."},
                   {"... --- * * *", ""}});
}

TEST(Sentences, FollowListsAndHeadingsButNotWrappedLines) {
  expect_readings(
      {{"Steps:\n1. Open it.\n2. Take it out\n3) Close it", "Steps : | 1 , Open it . | 2 , Take it out | 3 , Close it"},
       {"# Title\n## Part two\nsome text.", "Title | Part two | some text ."},
       {"* one\n* two\n\nBuy:\n- eggs\n- tea", "one | two | Buy : | eggs | tea"},
       {"She was\n12. He said\n- no", "She was 12 . | He said — no"},
       {"An exam-\nple of con-\ntrol in a well-\nmade sec-\ntion", "An example of control in a well-made section"},
       {"He said no. 5 left.", "He said no . | 5 left ."}});
}

TEST(Sentences, GoOnPastAbbreviations) {
  expect_readings({{"Dr. Lee met Mr. and Mrs. Cho.", "Doctor Lee met Mister and Missus Cho ."},
                   {"They saw Dr. Who on Elm Dr. It ran.", "They saw Doctor Who on Elm Drive . | It ran ."},
                   {"MR. HYDE", "Mister HYDE"},
                   {"St. Paul is on Elm St. He waits.", "Saint Paul is on Elm Street . | He waits ."},
                   {"J. A. Smith came. So did I. Ann left.", "J. A. Smith came . | So did I . | Ann left ."},
                   {"The U.S. Army left the U.S. It rained.", "The U.S. Army left the U.S. . | It rained ."},
                   {"Nuts, e.g. pecans, etc., are in.", "Nuts , for example pecans , et cetera , are in ."},
                   {"Pears, etc. Then more.", "Pears , et cetera . | Then more ."},
                   {"No. 5 won. No. It lost.", "number 5 won . | No . | It lost ."},
                   {"Acme Inc.", "Acme Incorporated ."}});
  expect_readings({{"Am 3. Mai kam z. B. Dr. Öz. Es war 1.250,50 usw. Gut.",
                    "Am 3. Mai kam z. B. Doktor Öz . | Es war 1.250,50 und so weiter Gut ."}},
                  Language::kGerman);
}

TEST(Sentences, ReadTheSameHoweverTheyWereTyped) {
  const std::string clean = read("\"It's a well-known café,\" she said -- at the office... Good.");
  EXPECT_EQ(clean, "“ It's a well-known café , ” she said — at the office … | Good .");
  for (const char* text :
       {"“It’s a well‑known café,” she said—at the ofﬁce… Good.",
        "„It´s a well-known cafe\u0301,“ she said – at the office . . . Good.",
        "« It's a well-known café, » she said - at the office... Good .",
        "\"It's a well-\r\nknown café,\"\r\nshe said -- at\r\r\nthe of\u00AD\r\nfice...\r\nGood.\r\n\x1A",
        "\n\n  \"It's a\n\nwell-known\tcafé,\" she\u00A0said -- at the\foffice...\n\n\nGood.\n\n",
        "\uFEFF\"It's a _well-known_ **café**,\" she👩‍👧said -- at the office... Good.",
        "\"It's a well-known café,\" she said -- at the 🇩🇪 office...❤️ Good 👍🏽.",
        "\x1B[1;32m\"It's a well-known café,\"\x1B[0m she said -- at the office... Good.\x1B[",
        "> \"Ｉt's a well-known ca\u200Dfé,\"\n> she said -- at the office...\n=====\nGood."}) {
    EXPECT_EQ(read(text), clean) << text;
  }
}

TEST(EnglishNumbers, AreReadAsPeopleSayThem) {
  expect_readings({{"It is 2.75 or $1,250,000.", "It is 2 point 7 5 or 1250000 dollars ."},
                   {"$1, $2.75, $0.01, £3.00", "1 dollar , 2 dollars and 75 cents , 1 cent , 3 pounds"},
                   {"€2.5 million or $3bn", "2 point 5 million euros or 3 billion dollars"},
                   {"$5-$10", "5 dollars to 10 dollars"},
                   {"1984, 1905, 1900, 2007, 2024, 1,984", "19 84 , 19 oh 5 , 19 hundred , 2007 , 20 24 , 1984"},
                   {"the 1990s and '80s", "the 19 nineties and eighties"},
                   {"1914–1918", "19 14 to 19 18"},
                   {"10:05, 9:00, 7:30 a.m. and 6:00pm", "10 oh 5 , 9 o'clock , 7 30 A.M. and 6 P.M."},
                   {"2024-01-22 or Mar. 3", "January 22nd 20 24 or March 3rd"},
                   {"-5°C, 1 km and .5%", "minus 5 degrees Celsius , 1 kilometer and point 5%"},
                   {"3/4 of 1½ is not 10² or 2 * 3", "3 quarters of 1 and ½ is not 10 squared or 2 × 3"},
                   {"Call (212) 555-0123", "Call ( 2 1 2 ) 5 5 5 0 1 2 3"},
                   {"1e-5, 3:1, 6'2", "1 times 10 to the minus 5 , 3 to 1 , 6 foot 2"},
                   {"x < 5 or ~5 or 10 - 3", "x less than 5 or about 5 or 10 minus 3"},
                   {"2 1/2 hours, 20 m²", "2 and a half hours , 20 square meters"},
                   {"1 000 000, 1 250 000, 1,000th", "1000000 , 1250000 , 1 thousandth"},
                   {"US$20 or €5,50", "20 dollars or 5 euros and 50 cents"},
                   {"12/25/2024", "12 25 20 24"},
                   {"COVID-19 is #1 in 1.2.3", "COVID 19 is number 1 in 1.2.3"},
                   {"Chapter IV: Henry VIII and I", "Chapter 4 : Henry the 8th and I"},
                   {"1234567890123456", "1 2 3 4 5 6 7 8 9 0 1 2 3 4 5 6"}});
}

TEST(Pieces, HoldEveryWordOnceWithinTheLimit) {
  for (const size_t length : {509, 510, 511, 1020, 1021, 2000}) {
    std::u32string phonemes;
    while (phonemes.size() < length) phonemes += phonemes.size() % 7 == 5 ? U' ' : U'a' + phonemes.size() % 26;
    phonemes.back() = 'z';
    const std::vector<std::u32string> pieces = cut_into_pieces(phonemes);
    EXPECT_EQ(pieces.size() == 1, length <= 510);
    std::u32string joined;
    for (const std::u32string& piece : pieces) {
      EXPECT_LE(piece.size(), 510U);
      EXPECT_GE(piece.size(), 240U);
      joined += (joined.empty() ? U"" : U" ") + piece;
    }
    EXPECT_EQ(joined, phonemes);
  }
}

TEST(Pieces, PreferAMarkAndCutAWordOnlyIfTheyMust) {
  EXPECT_THAT(cut_into_pieces(U"aa bb cc, dd ee ff gg hh", 20), testing::ElementsAre(U"aa bb cc,", U"dd ee ff gg hh"));
  EXPECT_THAT(cut_into_pieces(U"abcdefg", 3), testing::ElementsAre(U"abc", U"def", U"g"));
}

TEST(KokoroAlphabet, JoinsOnlyWhatEspeakTied) {
  EXPECT_EQ(to_utf8(to_kokoro_alphabet(U"t^ʃˈe^ɪnd^ʒ nˈʌtʃɛl lˈɪɾə^l bˈɜːd fˈoː^ɹ ɡˈo^ʊ bˈʌʔn̩", Accent::kAmerican)),
            "ʧˈAnʤ nˈʌtʃɛl lˈɪTᵊl bˈɜɹd fˈɔɹ ɡˈO bˈʌtn");
  EXPECT_EQ(to_utf8(to_kokoro_alphabet(U"ðe^ə ɡˈə^ʊt bˈɜːd hˈi^ə", Accent::kBritish)), "ðɛː ɡˈQt bˈɜːd hˈɪə");
  EXPECT_EQ(to_utf8(to_kokoro_alphabet(U"pˈerɾo t^sˈa^ɪ", Accent::kNotEnglish)), "pˈerɾo ʦˈI");
}

std::string ipa(Espeak& espeak, const std::string& phrase) { return to_utf8(espeak.read_clause({&phrase, 1})[0]); }

TEST(Espeak, KeepsPhrasesApartAndInContext) {
  Espeak espeak("en-us");
  const std::string phrases[] = {"a", "cat", "ptk ptkpt"};
  const std::vector<std::u32string> answers = espeak.read_clause(phrases);
  EXPECT_THAT(answers, testing::ElementsAre(U"ɐ", U"kˈæt", testing::SizeIs(testing::Gt(20))));
  EXPECT_EQ(ipa(espeak, "cat"), "kˈæt");
}

TEST(Espeak, LosesNothingOfALongClause) {
  Espeak espeak("en-us");
  for (const auto& [word, sound] : Cases{{"cat", "kˈæt"}, {"777777777777777", "tɹˈɪli"}, {"wwx", "ˈɛks"}}) {
    std::string clause;
    for (int i = 0; i < 400; ++i) clause += word + ' ';
    const std::string answer = ipa(espeak, clause);
    int count = 0;
    for (size_t at = 0; (at = answer.find(sound, at)) != answer.npos; ++at) ++count;
    EXPECT_EQ(count, 400) << word;
  }
}

TEST(Espeak, WorksWhereTheMarkersReadDifferently) {
  for (const char* language : {"ky", "ml"}) {
    Espeak espeak(language);
    const std::string phrases[] = {"1", "2"};
    EXPECT_THAT(espeak.read_clause(phrases), testing::Each(testing::Not(testing::IsEmpty()))) << language;
  }
}

TEST(Espeak, NamesALanguageThatItLacks) {
  EXPECT_THAT(error_of([] { Espeak("zz-none").require_ready(); }), testing::HasSubstr("language \"zz-none\""));
  for (const char* name : {"", "--stdout", "../en", "en us"}) {
    EXPECT_THAT(error_of([&] { Espeak{name}; }), testing::HasSubstr("not the name of a language"));
  }
}

// HEADRACE_FUZZ_TEXTS asks for a longer run.
int fuzz_texts(int usual) {
  const char* wanted = std::getenv("HEADRACE_FUZZ_TEXTS");
  return wanted ? std::atoi(wanted) : usual;
}

std::string random_text(std::mt19937& random) {
  constexpr std::string_view kParts[] = {
      " ", " ",  " ",   "\n",  "\r\n", "\n\n",    ".",      ".",      ",",  "!",  "?",     "\"",  "'",
      "(", ")",  "[[",  "]]",  "-",    "—",       "…",      ":",      "/",  "$",  "£",     "%",   "#",
      "*", "0",  "1",   "9",   "00",   "1984",    "0s",     ",000",   "am", "km", "Dr",    "St",  "e.g",
      "I", "A",  "XI",  "The", "word", "million", "May",    "ß",      "é",  "\1", "\x1B[", "<a>", "~",
      "<", "e-", "000", "th",  "😀",    "\u0301",  "\u00AD", "\u200D", "½",  "語", "мир"};
  std::string text;
  for (size_t parts = random() % 40; parts > 0; --parts) {
    const auto c = static_cast<char32_t>(random() % (random() % 4 ? 0x3000 : 0x110000));
    const bool is_any = random() % 12 == 0 && (c < 0xD800 || c > 0xDFFF);
    const std::string part = is_any ? to_utf8({&c, 1}) : std::string(kParts[random() % std::size(kParts)]);
    for (size_t repeats = random() % 60 ? 1 : random() % 300; repeats > 0; --repeats) text += part;
  }
  return text;
}

TEST(Fuzz, TheSplitterKeepsEveryWordInOrderAndPassesNoCommand) {
  std::mt19937 random(1);
  for (int round = fuzz_texts(3000); round > 0; --round) {
    // Words that no rule rewrites, between stretches of anything.
    const std::string text = random_text(random) + " alpha " + random_text(random) + " omega " + random_text(random);
    std::string words;
    for (const Sentence& sentence : split(text, static_cast<Language>(round % 3))) {
      ASSERT_LE(sentence.size(), SentenceSplitter::kMostTokens + 8) << text;
      for (const Token& token : sentence) {
        ASSERT_NE(token.word.empty(), token.mark == 0) << text;
        ASSERT_EQ(find_invalid_utf8(token.word), std::string::npos) << text;
        for (const char c : token.word) ASSERT_TRUE(c != '[' && c != ']' && static_cast<uint8_t>(c) >= ' ') << text;
        for (const char* kept : {"alpha", "omega"}) words += token.word.find(kept) != std::string::npos ? kept : "";
      }
    }
    ASSERT_EQ(words, "alphaomega") << text;
  }
}

TEST(Fuzz, EspeakAnswersWhateverTheSplitterGives) {
  std::mt19937 random(2);
  Espeak espeak("en-us");
  for (int round = fuzz_texts(3000) / 30; round > 0; --round) {
    for (const Sentence& sentence : split(random_text(random), Language::kEnglish)) {
      std::string words;
      for (const Token& token : sentence) words += token.word + ' ';
      ASSERT_EQ(error_of([&] { ipa(espeak, words); }), "no error");
      ASSERT_EQ(ipa(espeak, "cat"), "kˈæt") << "after " << words;
    }
  }
}

TEST(Fuzz, AnyBytesDecodeToUtf8OrAnError) {
  std::mt19937 random(3);
  for (int round = fuzz_texts(3000); round > 0; --round) {
    std::string bytes = (round % 5 ? "" : "\xFF\xFE") + random_text(random) + ' ';
    for (size_t damage = random() % 4; damage > 0; --damage)
      bytes[random() % bytes.size()] = static_cast<char>(random());
    const std::string error = error_of([&] { EXPECT_EQ(find_invalid_utf8(decode_text(bytes).utf8), bytes.npos); });
    ASSERT_THAT(error, testing::AnyOf("no error", testing::HasSubstr("Save it as")));
  }
}

}  // namespace
}  // namespace headrace::speech

#include "speech/phonemes/espeak.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "speech/text/unicode.h"

namespace headrace::speech {
namespace {

constexpr int kTimeoutSeconds = 30;

// espeak-ng answers a line with any number of lines, and says nothing of where its input's words went. Phoneme input
// always reads the same, so it serves to mark places. No text reads like these: any word has a vowel or a stress.
constexpr std::string_view kEndOfAnswer = "[[ptkpt]]";
constexpr std::string_view kEndOfPhrase = "[[ptk]]";

// It silently drops what overflows its buffers: 1000 bytes of a line, 1000 phonemes of a clause, 200 of a word.
constexpr int kLineWeight = 480;
constexpr int kWordWeight = 128;

// No less than the character's bytes, and about as many as the phonemes that it may turn into.
int weight_of(char32_t c, bool is_spelt_out) {
  if (c < 0x80 && is_letter(c)) return is_spelt_out ? 7 : is_lower(c) ? 1 : 4;
  if (is_digit(c)) return 8;
  if (c < 0x250) return is_letter(c) ? 3 : is_one_of(c, U"'.,-") ? 1 : 8;
  return c < 0x2000 ? 4 : 12;
}

class Lines {
 public:
  void add_text(std::string_view text) {
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
      end = std::min(text.find(' ', start), text.size());
      add_in_parts(text.substr(start, end - start));
    }
  }

  void add_word(std::string_view word, int weight) {
    if (word.empty()) return;
    if (lines_.empty() || weight_ + weight > kLineWeight) {
      lines_.emplace_back(word);
      weight_ = weight;
    } else {
      lines_.back().append(" ").append(word);
      weight_ += weight + 1;
    }
  }

  const std::vector<std::string>& all() const { return lines_; }

 private:
  void add_in_parts(std::string_view word) {
    const bool has_no_vowel = word.find_first_of("aeiouyAEIOUY") == word.npos;
    std::u32string part;
    int weight = 0;
    for (const char32_t c : to_utf32(word)) {
      if (c < ' ' || c == '[') throw InternalError("Text reached espeak-ng without being cleaned.");
      if (weight + weight_of(c, has_no_vowel) > kWordWeight) {
        add_word(to_utf8(std::exchange(part, {})), std::exchange(weight, 0));
      }
      part += c;
      weight += weight_of(c, has_no_vowel);
    }
    add_word(to_utf8(part), weight);
  }

  std::vector<std::string> lines_;
  int weight_ = 0;
};

// A word from another language is wrapped in the languages' names, as in (en)tˈiːm(de).
std::u32string without_language_names(std::u32string ipa) {
  for (size_t open; (open = ipa.find('(')) != ipa.npos;) {
    const size_t close = ipa.find(')', open);
    ipa.erase(open, close == ipa.npos ? 1 : close - open + 1);
  }
  return ipa;
}

std::string program() {
  const char* named = std::getenv("HEADRACE_ESPEAK");
  return named && *named ? named : "espeak-ng";
}

}  // namespace

Espeak::Espeak(std::string voice) : voice_(std::move(voice)) {
  // It takes the name for a path, and keeps it in 40 bytes.
  const auto is_plain = [](char c) { return c > 0 && (is_alphanumeric(c) || is_one_of(c, U"-_+/")); };
  if (voice_.empty() || voice_.size() > 32 || !is_letter(voice_[0]) ||
      !std::all_of(voice_.begin(), voice_.end(), is_plain)) {
    throw Error(fmt::format(R"("{}" is not the name of a language. `espeak-ng --voices` lists them.)", voice_));
  }
  start();
}

void Espeak::start() {
  end_of_phrase_.clear();
  end_of_answer_.clear();
  try {
    // Even when quiet it makes the sound, which takes half as long at its highest plain rate and with no last pause.
    process_ = std::make_unique<os::ChildProcess>(
        std::vector<std::string>{program(), "-q", "-b", "1", "--ipa", "--tie=^", "-s", "449", "-z", "-v", voice_});
  } catch (const std::system_error& error) {
    throw Error(fmt::format(
        "Speech needs the program espeak-ng, and \"{}\" cannot be started: {}. Install it (on Debian or Ubuntu: sudo "
        "apt-get install espeak-ng), or give its path in HEADRACE_ESPEAK.",
        program(), error.code().message()));
  }
}

std::optional<std::string> Espeak::next_line() {
  std::optional<std::string> line = process_->read_line(kTimeoutSeconds);
  if (line) line->erase(0, line->find_first_not_of(' '));
  return line;
}

bool Espeak::learn_markers() {
  process_->write(fmt::format("{}\n{}\n", kEndOfPhrase, kEndOfAnswer));
  for (std::string* marker : {&end_of_phrase_, &end_of_answer_}) {
    while (marker->empty()) {
      const std::optional<std::string> line = next_line();
      if (!line) return false;
      *marker = *line;
    }
  }
  return true;
}

std::optional<std::string> Espeak::exchange(const std::string& line) {
  if (end_of_answer_.empty() && !learn_markers()) return std::nullopt;
  process_->write(fmt::format("{}\n{}\n", line, kEndOfAnswer));
  std::string answer;
  while (const std::optional<std::string> part = next_line()) {
    if (*part == end_of_answer_) return answer;
    answer += *part + ' ';
  }
  return std::nullopt;
}

std::u32string Espeak::read_line(const std::string& line) {
  std::string complaints;
  // Twice, since the process may have been killed since the last line.
  for (int attempt = 0; attempt < 2; ++attempt) {
    if (!process_ || !process_->is_ours()) start();
    if (const std::optional<std::string> answer = exchange(line)) return without_language_names(to_utf32(*answer));
    complaints = to_utf8(to_utf32(process_->complaints()));
    process_.reset();
  }
  if (complaints.empty()) complaints = "it gave no answer";
  if (line.empty()) {
    throw Error(
        fmt::format(R"(espeak-ng does not start with the language "{}": {}. `espeak-ng --voices` lists those it has.)",
                    voice_, complaints));
  }
  throw Error(fmt::format(R"(espeak-ng fails on "{}": {}. Reword or remove that passage.)", line, complaints));
}

void Espeak::require_ready() {
  const std::scoped_lock lock(mutex_);
  read_line("");
}

std::vector<std::u32string> Espeak::read_clause(std::span<const std::string> phrases) {
  Lines lines;
  for (const std::string& phrase : phrases) {
    if (&phrase != phrases.data()) lines.add_word(kEndOfPhrase, 8);
    lines.add_text(phrase);
  }
  std::u32string ipa;
  const std::scoped_lock lock(mutex_);
  for (const std::string& line : lines.all()) ipa += read_line(line);
  std::vector<std::u32string> answers(1);
  for (size_t start = 0, end; (end = ipa.find(' ', start)) != ipa.npos; start = end + 1) {
    const std::u32string word = ipa.substr(start, end - start);
    if (to_utf8(word) == end_of_phrase_) {
      if (answers.size() < phrases.size()) answers.emplace_back();
    } else if (!word.empty()) {
      answers.back() += answers.back().empty() ? word : U' ' + word;
    }
  }
  answers.resize(phrases.size());
  return answers;
}

}  // namespace headrace::speech

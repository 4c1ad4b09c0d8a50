// Words to IPA, by one espeak-ng process that stays alive. It is under the GPL, so it is never linked.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "os/child_process.h"

namespace headrace::speech {

// Joins the letters of one phoneme, as in a^ɪ and t^ʃ.
constexpr char32_t kTie = '^';

class Espeak {
 public:
  // Starts the process, and does not wait for it.
  explicit Espeak(std::string voice);

  // Throws Error if the process does not answer, as when it has no such voice.
  void require_ready();
  // The IPA of each phrase, read as consecutive parts of one clause. They must hold only words from a Tokenizer.
  // Safe to call from several threads.
  std::vector<std::u32string> read_clause(std::span<const std::string> phrases);

 private:
  void start();
  std::u32string read_line(const std::string& line);
  std::optional<std::string> exchange(const std::string& line);
  bool learn_markers();
  std::optional<std::string> next_line();

  std::string voice_;
  std::mutex mutex_;
  std::unique_ptr<os::ChildProcess> process_;
  // How the process reads the two markers, which depends on the language.
  std::string end_of_phrase_;
  std::string end_of_answer_;
};

}  // namespace headrace::speech

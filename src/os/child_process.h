// A program that is talked to in lines, through its standard input and output.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "os/descriptor.h"

namespace headrace::os {

class ChildProcess {
 public:
  // Finds command[0] on PATH; no shell is involved. Throws std::system_error if it cannot be started.
  explicit ChildProcess(const std::vector<std::string>& command);
  ~ChildProcess();

  // A child that has ended shows in the next read_line.
  void write(std::string_view text);
  // Nothing if the child has ended, or stays silent for that long.
  std::optional<std::string> read_line(int timeout_seconds);
  // The start of what it has written to standard error.
  std::string complaints() const;
  // False in a forked copy of the process that started it, which must not share the conversation.
  bool is_ours() const;

 private:
  Descriptor socket_;
  Descriptor complaints_;
  int parent_;
  int child_ = 0;
  std::string received_;
};

}  // namespace headrace::os

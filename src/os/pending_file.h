// A file that takes its name only when it is complete.
#pragma once

#include <filesystem>

#include "os/descriptor.h"

namespace headrace::os {

// Where the file system allows, it has no name at all until then, so even a killed process leaves nothing behind.
class PendingFile {
 public:
  explicit PendingFile(const std::filesystem::path& target);
  ~PendingFile();

  int descriptor() const { return descriptor_.get(); }
  // Moves the descriptor's position to the start.
  void rewind() const;
  void commit();
  [[noreturn]] void fail(const std::string& cause) const;

 private:
  std::filesystem::path target_;
  std::filesystem::path temporary_;
  bool has_name_ = false;
  Descriptor descriptor_;
};

}  // namespace headrace::os

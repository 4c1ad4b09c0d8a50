// A file that takes its name only when it is complete.
#pragma once

#include <filesystem>

#include "speech/descriptor.h"

namespace headrace::speech {

// Where the file system allows, it has no name at all until then, so even a killed process leaves nothing behind.
class PendingFile {
 public:
  explicit PendingFile(const std::filesystem::path& target);
  ~PendingFile();

  int descriptor() const { return descriptor_.get(); }
  void commit();
  [[noreturn]] void fail(const std::string& cause) const;

 private:
  std::filesystem::path target_;
  std::filesystem::path temporary_;
  bool has_name_ = false;
  Descriptor descriptor_;
};

}  // namespace headrace::speech

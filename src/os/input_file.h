// A large file that is parsed in place and read in parts.
#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "os/descriptor.h"

namespace headrace::os {

class InputFile {
 public:
  // Throws Error unless it is a regular file that can be read.
  explicit InputFile(const std::filesystem::path& path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  int64_t size_bytes() const { return size_bytes_; }
  // The whole file, for parsing. Only the pages that are looked at take memory, and only until the next read().
  std::string_view mapped();
  // Throws Error if the file ends too soon.
  void read(int64_t offset_bytes, std::span<std::byte> to) const;

 private:
  std::filesystem::path path_;
  Descriptor descriptor_;
  int64_t size_bytes_ = 0;
  void* mapping_ = nullptr;
};

}  // namespace headrace::os

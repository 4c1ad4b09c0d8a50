// Access to a model's file, and to the files of weights beside it.
#pragma once

#include <filesystem>
#include <span>
#include <string_view>

namespace headrace::onnx {

class File {
 public:
  // Throws Error unless it is a regular file that can be read.
  explicit File(const std::filesystem::path& path);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  int64_t size_bytes() const { return size_bytes_; }
  // The whole file, for parsing. Only the pages that are looked at take memory, and only until the next read().
  std::string_view mapped();
  // Throws Error if the file ends too soon.
  void read(int64_t offset_bytes, std::span<std::byte> to) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  int64_t size_bytes_ = 0;
  void* mapping_ = nullptr;
};

// Where the external data that a model names lies. Throws Error if that is outside the model's folder.
std::filesystem::path external_path(const std::filesystem::path& model, std::string_view location);

}  // namespace headrace::onnx

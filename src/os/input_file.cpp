#include "os/input_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/error.h"

namespace headrace::os {

// Without O_NONBLOCK, opening a pipe would wait for a writer.
InputFile::InputFile(const std::filesystem::path& path)
    : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (!descriptor_) throw Error(fmt::format("{} cannot be opened: {}.", path.string(), describe_errno()));
  struct stat status {};
  if (fstat(descriptor_.get(), &status) != 0 || !S_ISREG(status.st_mode)) {
    throw Error(fmt::format("{} is {}. Name the model's file.", path.string(),
                            S_ISDIR(status.st_mode) ? "a folder" : "not a regular file"));
  }
  size_bytes_ = status.st_size;
}

InputFile::~InputFile() {
  if (mapping_ != nullptr) munmap(mapping_, size_bytes_);
}

std::string_view InputFile::mapped() {
  if (mapping_ == nullptr && size_bytes_ > 0) {
    void* address = mmap(nullptr, size_bytes_, PROT_READ, MAP_PRIVATE, descriptor_.get(), 0);
    if (address == MAP_FAILED) throw Error(fmt::format("{} cannot be mapped: {}.", path_.string(), describe_errno()));
    mapping_ = address;
  }
  return {static_cast<const char*>(mapping_), static_cast<size_t>(size_bytes_)};
}

void InputFile::read(int64_t offset_bytes, std::span<std::byte> to) const {
  if (mapping_ != nullptr) madvise(mapping_, size_bytes_, MADV_DONTNEED);
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_.get(), to.data(), to.size(), offset_bytes);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      throw Error(
          fmt::format("{} cannot be read: {}.", path_.string(), count < 0 ? describe_errno() : "it has shrunk"));
    }
    to = to.subspan(count);
    offset_bytes += count;
  }
}

}  // namespace headrace::os

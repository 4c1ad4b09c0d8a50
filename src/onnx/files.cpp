#include "onnx/files.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "onnx/network.h"

namespace headrace::onnx {

namespace fs = std::filesystem;

// Without O_NONBLOCK, opening a pipe would wait for a writer.
File::File(const fs::path& path) : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) throw Error(fmt::format("{} cannot be opened: {}.", path.string(), std::strerror(errno)));
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    throw Error(fmt::format("{} is {}. Name the model's file.", path.string(),
                            S_ISDIR(status.st_mode) ? "a folder" : "not a regular file"));
  }
  size_bytes_ = status.st_size;
}

File::~File() {
  if (mapping_ != nullptr) munmap(mapping_, size_bytes_);
  close(descriptor_);
}

std::string_view File::mapped() {
  if (mapping_ == nullptr && size_bytes_ > 0) {
    void* address = mmap(nullptr, size_bytes_, PROT_READ, MAP_PRIVATE, descriptor_, 0);
    if (address == MAP_FAILED)
      throw Error(fmt::format("{} cannot be mapped: {}.", path_.string(), std::strerror(errno)));
    mapping_ = address;
  }
  return {static_cast<const char*>(mapping_), static_cast<size_t>(size_bytes_)};
}

void File::read(int64_t offset_bytes, std::span<std::byte> to) const {
  if (mapping_ != nullptr) madvise(mapping_, size_bytes_, MADV_DONTNEED);
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_, to.data(), to.size(), offset_bytes);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      throw Error(
          fmt::format("{} cannot be read: {}.", path_.string(), count < 0 ? std::strerror(errno) : "it has shrunk"));
    }
    to = to.subspan(count);
    offset_bytes += count;
  }
}

fs::path external_path(const fs::path& model, std::string_view location) {
  const auto refuse = [&] {
    return Error(
        fmt::format("Its external data, \"{}\", lies outside the model's folder. Put the data beside the model.",
                    printable(location)));
  };
  const fs::path relative(location);
  if (location.empty() || location.find('\0') != std::string_view::npos || relative.is_absolute() ||
      *relative.lexically_normal().begin() == "..") {
    throw refuse();
  }
  const fs::path folder = fs::absolute(model).parent_path();
  std::error_code failure;
  fs::path resolved = fs::canonical(folder / relative, failure);
  if (failure) {
    throw Error(fmt::format("Its external data, \"{}\", cannot be found: {}. Put that file beside the model.",
                            printable(location), failure.message()));
  }
  // A download cache links the model and its data to files that lie side by side elsewhere.
  const bool is_inside = *resolved.lexically_relative(fs::canonical(folder)).begin() != "..";
  if (!is_inside && resolved.parent_path() != fs::canonical(model).parent_path()) throw refuse();
  return resolved;
}

}  // namespace headrace::onnx

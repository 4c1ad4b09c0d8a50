// Writing to a descriptor that somebody else opened: a pipe, a terminal or a file.
#pragma once

#include <cstdint>
#include <span>

namespace headrace::os {

// Both writes throw std::system_error.
class OutputStream {
 public:
  explicit OutputStream(int descriptor) : descriptor_(descriptor) {}

  int64_t written_bytes() const { return written_bytes_; }
  // Waits for room, even if the descriptor is set not to block.
  void write(std::span<const std::byte> bytes);
  // Replaces the first bytes that were written. Does nothing where that is not possible, as on a pipe.
  void try_to_rewrite_start(std::span<const std::byte> bytes) const;

 private:
  int descriptor_;
  int64_t written_bytes_ = 0;
};

}  // namespace headrace::os

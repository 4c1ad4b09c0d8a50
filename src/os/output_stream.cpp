#include "os/output_stream.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace headrace::os {

void OutputStream::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes = bytes.subspan(count);
      written_bytes_ += count;
    } else if (errno == EAGAIN) {
      pollfd room{.fd = descriptor_, .events = POLLOUT};
      poll(&room, 1, -1);
    } else if (errno != EINTR) {
      throw std::system_error(errno, std::generic_category());
    }
  }
}

void OutputStream::try_to_rewrite_start(std::span<const std::byte> bytes) const {
  const off_t start = lseek(descriptor_, 0, SEEK_CUR) - written_bytes_;
  // With O_APPEND, Linux appends whatever the offset.
  if (start < 0 || (fcntl(descriptor_, F_GETFL) & O_APPEND) != 0) return;
  if (pwrite(descriptor_, bytes.data(), bytes.size(), start) < 0)
    throw std::system_error(errno, std::generic_category());
}

}  // namespace headrace::os

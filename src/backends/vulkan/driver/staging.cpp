#include "backends/vulkan/driver/staging.h"

#include <cstring>

#include "core/layout.h"

namespace headrace::vulkan {

Staging::Staging(Memory& memory, Stream& stream)
    : stream_(stream),
      uploads_(memory, 2 * kHalfBytes, Use::kHost),
      downloads_(memory, 2 * kHalfBytes, Use::kDownload) {}

void Staging::upload(std::span<const std::byte> from, std::byte* to) {
  while (!from.empty()) {
    if (used_bytes_ == kHalfBytes) {
      stream_.wait(std::exchange(other_half_last_use_, stream_.flush()));
      half_ = 1 - half_;
      used_bytes_ = 0;
    }
    const int64_t bytes = std::min(std::ssize(from), kHalfBytes - used_bytes_);
    const int64_t offset_bytes = half_ * kHalfBytes + used_bytes_;
    std::memcpy(uploads_.mapped() + offset_bytes, from.data(), bytes);
    used_bytes_ += round_up(bytes, kVectorBytes);
    stream_.copy(Range::of(uploads_.address() + offset_bytes, bytes), to);
    from = from.subspan(bytes);
    to += bytes;
  }
}

void Staging::download(const std::byte* from, std::span<std::byte> to) {
  while (!to.empty()) {
    const int64_t bytes = std::min(std::ssize(to), 2 * kHalfBytes);
    stream_.copy(Range::of(from, bytes), downloads_.address());
    stream_.finish();
    std::memcpy(to.data(), downloads_.mapped(), bytes);
    to = to.subspan(bytes);
    from += bytes;
  }
}

}  // namespace headrace::vulkan

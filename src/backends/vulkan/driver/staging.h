// Copies between ordinary host memory and the device, through small buffers that both can reach.
#pragma once

#include "backends/vulkan/driver/stream.h"

namespace headrace::vulkan {

class Staging {
 public:
  Staging(Memory& memory, Stream& stream);

  void upload(std::span<const std::byte> from, std::byte* to);
  void download(const std::byte* from, std::span<std::byte> to);

 private:
  // The host fills one half while the device empties the other.
  static constexpr int64_t kHalfBytes = 4 << 20;

  Stream& stream_;
  Allocation uploads_, downloads_;
  int64_t half_ = 0, used_bytes_ = 0;
  uint64_t other_half_last_use_ = 0;
};

}  // namespace headrace::vulkan

// How much host memory may be pinned for spilling, over all GPUs.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

#include "spill/driver.h"

namespace headrace::spill {

class HostBudget {
 public:
  // Pinned pages cannot be swapped or reclaimed, so taking the last of the memory would get the process killed.
  static constexpr int64_t kMarginBytes = int64_t{1} << 30;

  // `available_bytes` tells what the machine and the container have left at present.
  explicit HostBudget(std::function<int64_t()> available_bytes) : available_bytes_(std::move(available_bytes)) {}

  // The default is three quarters of what is available. No limit exceeds what is available now, because some drivers'
  // pinned pages never show in a container's usage.
  void set_limit(std::optional<int64_t> bytes) {
    const int64_t possible_bytes = std::max<int64_t>(available_bytes_() - kMarginBytes, 0) + held_bytes_;
    limit_bytes_ = std::min(bytes.value_or(possible_bytes / 4 * 3), possible_bytes);
  }

  int64_t limit_bytes() const { return limit_bytes_; }
  int64_t held_bytes() const { return held_bytes_; }

  // Reads several files, so ask once for many pages.
  int64_t room_pages() const {
    return std::max<int64_t>(std::min(limit_bytes_ - held_bytes_, available_bytes_() - kMarginBytes), 0) / kPageBytes;
  }

  bool take_page() {
    if ((held_bytes_ += kPageBytes) <= limit_bytes_) return true;
    return_page();
    return false;
  }

  void return_page() { held_bytes_ -= kPageBytes; }

 private:
  std::function<int64_t()> available_bytes_;
  std::atomic<int64_t> limit_bytes_ = 0, held_bytes_ = 0;
};

}  // namespace headrace::spill

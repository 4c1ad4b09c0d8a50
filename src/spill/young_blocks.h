// Learns how much of the card the short-lived blocks need.
//
// An allocator cannot see kernels, but a block that was made a moment ago is about to be used, perhaps many times over,
// as a convolution's input is. One that has outlived many others is usually a cache that is read once in a while.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <utility>

namespace headrace::spill {

class YoungBlocks {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // A residual block of a model makes about this many tensors.
  static constexpr int64_t kCount = 32;
  // Longer than one step of a program that spills usually takes.
  static constexpr std::chrono::seconds kMemory{2};

  // Blocks are numbered from 0 in the order of these calls.
  int64_t next_number() const { return next_number_; }
  bool is_young(int64_t number) const { return next_number_ - number <= kCount; }

  // Each returns true if more room may now be lacking.
  bool add(int64_t bytes) {
    const int64_t aged_bytes = std::exchange(sizes_[next_number_++ % kCount], bytes);
    live_bytes_ += bytes - aged_bytes;
    return aged_bytes > 0 && wanted_bytes_ > 0;
  }
  bool remove(int64_t number, bool had_spilled, Time now) {
    if (!is_young(number)) return false;
    const bool wants_more = had_spilled && live_bytes_ > wanted_bytes_;
    if (wants_more) wanted_bytes_ = live_bytes_;
    if (2 * live_bytes_ >= wanted_bytes_) last_needed_ = now;
    live_bytes_ -= std::exchange(sizes_[number % kCount], 0);
    return wants_more;
  }

  // What they should have of the card beyond what they hold. Nothing unless one has died young on the host.
  int64_t reserve_bytes(Time now) {
    if (now - last_needed_ > kMemory) forget();
    return wanted_bytes_ > live_bytes_ ? wanted_bytes_ - live_bytes_ : 0;
  }
  int64_t wanted_bytes() const { return wanted_bytes_; }
  void forget() { wanted_bytes_ = 0; }

 private:
  std::array<int64_t, kCount> sizes_{};  // Zero once freed.
  int64_t next_number_ = 0;
  int64_t live_bytes_ = 0, wanted_bytes_ = 0;
  Time last_needed_;
};

}  // namespace headrace::spill

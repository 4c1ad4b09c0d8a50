// Prefetching for walks that read much the same scattered memory each time, and would mostly be waiting for it.
#pragma once

#include <cstddef>
#include <vector>

namespace headrace {

// The memory that the last walk read, in order. Nothing is read through these addresses, so they may be stale.
struct Trail {
  std::vector<const void*> addresses;
};

// Asks for what the last walk read a little further on, and leaves the trail for the next.
class TrailFollower {
 public:
  // It takes the addresses away for a while, since another thread may start a walk whenever this one calls Python.
  explicit TrailFollower(Trail* trail) : trail_(trail) {
    if (trail != nullptr) addresses_.swap(trail->addresses);
  }
  TrailFollower(const TrailFollower&) = delete;
  TrailFollower& operator=(const TrailFollower&) = delete;
  ~TrailFollower() {
    if (trail_ != nullptr) addresses_.swap(trail_->addresses);
  }

  void pass(const void* address) {
    if (trail_ == nullptr) return;
    if (position_ + kAhead >= addresses_.size()) addresses_.resize(2 * (position_ + kAhead));
    __builtin_prefetch(addresses_[position_ + kAhead]);
    addresses_[position_++] = address;
  }
  void pass(const void* start, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += kCacheLineBytes) pass(static_cast<const char*>(start) + offset);
  }

 private:
  static constexpr size_t kAhead = 96;
  static constexpr size_t kCacheLineBytes = 64;

  Trail* trail_;
  std::vector<const void*> addresses_;
  size_t position_ = 0;
};

}  // namespace headrace

// Decides where barriers go: only before a command that touches bytes which one since the last barrier conflicts with.
#pragma once

#include <algorithm>
#include <span>

#include "backends/vulkan/driver/memory.h"

namespace headrace::vulkan {

struct Access {
  Range range;
  bool writes = false;
  // It was checked for an earlier command, which takes other elements of the same range.
  bool is_settled = false;
};

class Hazards {
 public:
  // Notes a command, and says whether a barrier must come before it.
  bool admit(std::span<const Access> accesses) {
    // Comparing with a long list would cost more than a barrier does.
    constexpr size_t kMostOpen = 256;
    const bool conflicts = open_.size() > kMostOpen || std::ranges::any_of(accesses, [&](const Access& access) {
                             return !access.is_settled && std::ranges::any_of(open_, [&](const Access& earlier) {
                               return (access.writes || earlier.writes) && access.range.overlaps(earlier.range);
                             });
                           });
    if (conflicts) clear();
    open_.insert(open_.end(), accesses.begin(), accesses.end());
    return conflicts;
  }
  // For a barrier that was placed for another reason.
  void clear() { open_.clear(); }

 private:
  std::vector<Access> open_;
};

}  // namespace headrace::vulkan

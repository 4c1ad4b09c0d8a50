// The pager of a device that bounds the size of one buffer, and so of the arena, well below its memory.
#pragma once

#include <algorithm>

#include "runtime/pager.h"

namespace headrace {

class BoundedPager : public Pager {
 public:
  virtual int64_t largest_bytes() const = 0;
};

// The part of `room_bytes` that a plan can use.
inline int64_t within_one_buffer(const Pager* pager, int64_t room_bytes) {
  const auto* bounded = dynamic_cast<const BoundedPager*>(pager);
  return bounded != nullptr ? std::min(room_bytes, bounded->largest_bytes()) : room_bytes;
}

}  // namespace headrace

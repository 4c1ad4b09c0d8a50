#include "runtime/courier.h"

#include <utility>

#include "core/error.h"

namespace headrace {

Courier::~Courier() {
  try {
    for (const Lane& lane : lanes_) {
      if (lane.awaited < lane.started) pager_->await_copy(queue_, lane.place, lane.started - 1);
    }
  } catch (const Error&) {
    // A failed device reports itself on its next use.
  }
}

void Courier::reach(size_t step) {
  for (auto& [place, transfers, started, awaited] : lanes_) {
    for (; started < transfers.size() && std::cmp_equal(transfers[started].start_step, step); ++started) {
      const Transfer& copy = transfers[started];
      const std::span from(addresses_[copy.source] + copy.source_offset_bytes, plan_.buffers[copy.target].bytes);
      pager_->start_copy(queue_, place, started, from, addresses_[copy.target]);
    }
    for (; awaited < started && std::cmp_equal(transfers[awaited].wait_step, step); ++awaited) {
      pager_->await_copy(queue_, place, awaited);
    }
  }
}

}  // namespace headrace

#include "runtime/fetcher.h"

#include <utility>

#include "core/error.h"

namespace headrace {

Fetcher::~Fetcher() {
  try {
    if (awaited_ < started_) pager_->await_copy(queue_, started_ - 1);
  } catch (const Error&) {
    // A failed device reports itself on its next use.
  }
}

void Fetcher::reach(size_t step) {
  const std::vector<Fetch>& fetches = plan_.fetches;
  for (; started_ < fetches.size() && std::cmp_equal(fetches[started_].start_step, step); ++started_) {
    const Fetch& fetch = fetches[started_];
    const std::span from(addresses_[fetch.source] + fetch.source_offset_bytes, plan_.buffers[fetch.target].bytes);
    pager_->start_copy(queue_, started_, from, addresses_[fetch.target]);
  }
  for (; awaited_ < started_ && std::cmp_equal(fetches[awaited_].wait_step, step); ++awaited_) {
    pager_->await_copy(queue_, awaited_);
  }
}

}  // namespace headrace

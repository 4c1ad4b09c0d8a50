// Issues the fetches of one run.
#pragma once

#include "plan/plan.h"
#include "runtime/pager.h"

namespace headrace {

class Fetcher {
 public:
  // `addresses` are those of the plan's buffers. The pager may be null if the plan has no fetches.
  Fetcher(const Plan& plan, std::span<std::byte* const> addresses, Pager* pager, Queue queue)
      : plan_(plan), addresses_(addresses), pager_(pager), queue_(queue) {}
  // A cancelled run's copies must not land in the arena during the next run.
  ~Fetcher();
  Fetcher(const Fetcher&) = delete;
  Fetcher& operator=(const Fetcher&) = delete;

  // Starts and awaits what the plan puts before this step.
  void reach(size_t step);

 private:
  const Plan& plan_;
  std::span<std::byte* const> addresses_;
  Pager* pager_;
  Queue queue_;
  size_t started_ = 0, awaited_ = 0;
};

}  // namespace headrace

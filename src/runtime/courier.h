// Issues the transfers of one run.
#pragma once

#include <array>

#include "plan/plan.h"
#include "runtime/pager.h"

namespace headrace {

class Courier {
 public:
  // `addresses` are those of the plan's buffers. The pager may be null if the plan has no transfers.
  Courier(const Plan& plan, std::span<std::byte* const> addresses, Pager* pager, Queue queue)
      : plan_(plan),
        addresses_(addresses),
        pager_(pager),
        queue_(queue),
        lanes_{{{Place::kHost, plan.stores}, {Place::kDevice, plan.fetches}}} {}
  // A cancelled run's copies must not land during the next run.
  ~Courier();
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;

  // Starts and awaits what the plan puts before this step.
  void reach(size_t step);

 private:
  struct Lane {
    Place place;
    std::span<const Transfer> transfers;
    size_t started = 0, awaited = 0;
  };

  const Plan& plan_;
  std::span<std::byte* const> addresses_;
  Pager* pager_;
  Queue queue_;
  std::array<Lane, 2> lanes_;
};

}  // namespace headrace

// Keeps one plan within a budget: finds its weights' blocks, and has them brought to the device or streamed.
#pragma once

#include "plan/streaming.h"
#include "runtime/budget.h"

namespace headrace {

class Residency {
 public:
  Residency(std::shared_ptr<Tenant> tenant, Plan plan);

  // Makes room for a run on these inputs, or throws OutOfMemoryError. Needs the device's mutex held.
  void settle(std::span<const void* const> inputs);
  // What to run after `settle`. It is another object whenever it has changed.
  const std::shared_ptr<const StreamedPlan>& streamed() const { return streamed_; }
  // What the last run held against the budget, with the weights of all its tenants.
  int64_t held_bytes() const { return held_bytes_; }

 private:
  // The blocks of the plan's weights, in the order of `layout_`.
  Blocks locate(std::span<const void* const> inputs);
  Blocks resident_among(const Blocks& blocks) const;

  std::shared_ptr<Tenant> tenant_;
  Plan plan_;
  int64_t argument_bytes_ = 0;
  std::vector<const void*> weight_addresses_;
  std::vector<std::weak_ptr<Block>> blocks_;
  std::vector<WeightBlock> layout_;
  std::shared_ptr<const StreamedPlan> streamed_;
  int64_t planned_room_bytes_ = 0;
  std::atomic<int64_t> held_bytes_ = 0;
};

}  // namespace headrace

// Keeps one plan within a budget: finds its weights' blocks, and has them brought to the device or streamed.
#pragma once

#include "plan/streaming.h"
#include "runtime/budget.h"
#include "runtime/executable.h"

namespace headrace {

class Residency {
 public:
  // Weights are streamed whenever they must be, but activations leave the device only if `on_host` says so.
  Residency(std::shared_ptr<Tenant> tenant, Plan plan, OnHost on_host);

  // Plans for these inputs and this room, and moves nothing. If nothing fits, the smallest plan is returned.
  const StreamedPlan& plan_for(std::span<const void* const> inputs, int64_t room_bytes);
  // Of the last plan made, for the same inputs.
  Needs needs(std::span<const void* const> inputs) { return needs_among(locate(inputs)); }
  // Makes room for a run on these inputs, or throws OutOfMemoryError. Needs the device's mutex held.
  void settle(std::span<const void* const> inputs);
  // What to run after `settle`. It is another object whenever it has changed.
  const std::shared_ptr<const StreamedPlan>& streamed() const { return streamed_; }
  // Where that plan's host memory begins.
  std::byte* host_base() const { return host_arena_->pages->address(); }
  // What the last run held against the budget, with the weights of all its tenants.
  int64_t held_bytes() const { return held_bytes_; }
  // Than the least that it has planned for.
  bool has_much_more_room() const;

 private:
  // The blocks of the plan's weights, in the order of `layout_`.
  Blocks locate(std::span<const void* const> inputs);
  void plan_again(int64_t room_bytes);
  Needs needs_among(const Blocks& blocks) const;

  std::shared_ptr<Tenant> tenant_;
  Plan plan_;
  std::shared_ptr<HostArena> host_arena_;  // Null unless activations may leave.
  int64_t argument_bytes_ = 0;
  std::vector<const void*> weight_addresses_;
  std::vector<std::weak_ptr<Block>> blocks_;
  std::vector<WeightBlock> layout_;
  std::shared_ptr<const StreamedPlan> streamed_;
  int64_t planned_room_bytes_ = 0;
  std::atomic<int64_t> least_room_bytes_ = Budget::kNoLimit;
  std::atomic<bool> was_short_of_memory_ = false;
  std::atomic<int64_t> held_bytes_ = 0;
};

}  // namespace headrace

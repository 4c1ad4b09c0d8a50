// Fits a plan into less memory than its weights need, by fetching some of them from the host on every run.
#pragma once

#include "plan/plan.h"

namespace headrace {

// Weights move in blocks, each a range of addresses that holds several of them whole.
struct WeightBlock {
  struct Member {
    BufferId buffer = kNoBuffer;
    int64_t offset_bytes = 0;
  };
  int64_t bytes = 0;
  std::vector<Member> members;  // Those that the plan reads.
};

// What one copy must cover to bring all that a plan reads of a block, keeping each weight's alignment.
struct BlockCopy {
  BufferId source = kNoBuffer;
  int64_t source_offset_bytes = 0;
  int64_t begin_bytes = 0;  // In the block.
  int64_t bytes = 0;
};
BlockCopy copy_of_block(const Plan& plan, const WeightBlock& block);

struct StreamedPlan {
  Plan plan;
  std::vector<size_t> resident_blocks;  // Those that must be on the device.
  int64_t device_bytes = 0;             // They and the arena.
  int64_t streamed_bytes = 0;           // Of weights, in each run.
  int64_t stored_bytes = 0;             // Of activations that are written to the host, in each run.
};

// Takes a plan with offsets, and keeps its steps and their layouts. If no plan fits in `room_bytes`, the smallest is
// returned. Blocks that cannot move are on the host, so all of them are fetched.
StreamedPlan plan_streaming(const Plan& plan, std::span<const WeightBlock> blocks, int64_t room_bytes,
                            bool blocks_move = true);

}  // namespace headrace

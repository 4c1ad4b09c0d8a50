// Fits a plan into less memory than its activations need, by keeping them on the host while no kernel uses them.
#pragma once

#include "plan/streaming.h"

namespace headrace {

// Takes a plan with offsets, and keeps its steps and their layouts. No block stays on the device between runs, and one
// may be fetched several times in a run. If no plan fits in `room_bytes`, the smallest is returned.
StreamedPlan plan_offload(const Plan& plan, std::span<const WeightBlock> blocks, int64_t room_bytes);

}  // namespace headrace

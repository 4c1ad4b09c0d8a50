// Lets a plan's stores and fetches run beside its kernels.
#pragma once

#include "plan/plan.h"

namespace headrace {

// Takes a plan with offsets whose transfers are awaited as soon as they start. Has stores awaited later and fetches
// started earlier, by as long as the link needs and as far as their buffers find a place in `arena_bytes`.
void overlap_transfers(Plan& plan, std::span<const double> start_times, int64_t arena_bytes);

}  // namespace headrace

// Has kernels write straight into the concatenation or output that wants their result.
#pragma once

#include "plan/layouts.h"

namespace headrace {

// Outputs of at most `staged_bytes` keep their copy, so that a recording holds none of their addresses.
void place_results(LaidOutGraph& laid_out, int64_t staged_bytes);

// Where each operand of a Concat belongs.
std::vector<Site> part_sites(const LaidOutGraph& laid_out, Value concat);

}  // namespace headrace

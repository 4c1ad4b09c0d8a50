// Chooses the ops that run in fp8 when the user asks for it.
#pragma once

#include "graph/graph.h"

namespace headrace {

// Sets `allow_fp8` on the 16-bit products and attention that are large enough to repay the rounding of their operands.
// It comes before any split, so that a budget changes no op's precision.
Graph allow_fp8(const Graph& graph);

}  // namespace headrace

// Runs a float16 graph in float32, for models whose activations overflow float16.
#pragma once

#include "graph/graph.h"

namespace headrace {

// Inputs and outputs keep their dtype. Each input is widened just before its first use, so weights need no second copy.
Graph widen_float16(const Graph& graph);

}  // namespace headrace

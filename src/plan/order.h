// The order in which a graph's nodes run.
#pragma once

#include "graph/graph.h"

namespace headrace {

// The graph's own order, except that where a node could overwrite its operand but for a few later readers, and their
// results are smaller than that operand, they run first. In a VAE's widest block this saves a fifth of the peak.
std::vector<Value> execution_order(const Graph& graph);

// The first phase that has an output that needs each value.
std::vector<int32_t> phase_of_each(const Graph& graph);

}  // namespace headrace

// The ops of ops/gradients.h as graphs of ordinary ops, for back ends that have no kernel for them.
#pragma once

#include "graph/graph.h"

namespace headrace::gradients {

// Adds nodes that compute what this one does, and returns their result. kNoValue if it is no op of training.
Value expand(Graph& graph, Value value);

// x with the order on one axis reversed.
Value reversed(Graph& graph, Value x, int64_t axis);

}  // namespace headrace::gradients

// Builders that pick or repeat elements, of any dtype. Indices are int64, and none may be negative.
#pragma once

#include "graph/graph.h"

namespace headrace::build {

// x's axis is replaced by the axes of the indices.
Value gather_axis(Graph& graph, Value x, Value indices, int64_t axis);

Value flip(Graph& graph, Value x, int64_t axis);
// a b -> a a b b: nearest-neighbour upsampling by a whole factor.
Value repeat_each(Graph& graph, Value x, int64_t axis, int64_t times);
// a b c -> c b a b c b a. Each amount is less than the axis' size.
Value pad_reflect(Graph& graph, Value x, int64_t axis, int64_t before, int64_t after);
// a b c -> a a a b c c c
Value pad_edge(Graph& graph, Value x, int64_t axis, int64_t before, int64_t after);

}  // namespace headrace::build

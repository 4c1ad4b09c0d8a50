// Builds views and elementwise ops in their shortest form. Front ends and passes both use these.
#pragma once

#include "graph/graph.h"

namespace headrace::build {

// A view that changes nothing is its operand, and two of a kind in a row become one.
Value reshape(Graph& graph, Value x, const Shape& shape);
Value permute(Graph& graph, Value x, const Axes& order);
Value slice(Graph& graph, Value x, int64_t axis, int64_t start, int64_t length, int64_t step = 1);
Value broadcast(Graph& graph, Value x, const Shape& shape);
// Moves one axis to another position and keeps the order of the rest.
Value move_axis(Graph& graph, Value x, int64_t from, int64_t to);

Value concat(Graph& graph, const std::vector<Value>& parts, int64_t axis);
// x with [start, start + part's size) on an axis replaced by `part`.
Value replace_slice(Graph& graph, Value x, Value part, int64_t axis, int64_t start);

Value constant(Graph& graph, float number, const TensorType& type);
// Throws ShapeError for the casts that would need more than float32 or int64 in between.
Value cast(Graph& graph, Value x, DType dtype);
// One instruction on operands that broadcast together, in the float domain if the opcode or any of them needs it.
Value apply(Graph& graph, Opcode opcode, const std::vector<Value>& operands, DType result);

}  // namespace headrace::build

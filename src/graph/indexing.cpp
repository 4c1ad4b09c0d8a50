#include "graph/indexing.h"

#include <fmt/core.h>

#include "core/error.h"
#include "graph/build.h"
#include "graph/layers.h"

namespace headrace::build {
namespace {

int64_t axis_size(const Graph& graph, Value x, int64_t axis) {
  if (axis < 0 || axis >= std::ssize(graph.shape(x))) {
    throw ShapeError(fmt::format("{} has no axis {}.", to_string(graph.type(x)), axis));
  }
  return graph.shape(x)[axis];
}

Value integers(Graph& graph, Opcode opcode, const std::vector<Value>& operands) {
  return apply(graph, opcode, operands, DType::kInt64);
}

// A program's constants are floats, which hold 24 bits.
Value integer(Graph& graph, int64_t number) {
  constexpr int64_t kBase = int64_t{1} << 24;
  const auto exactly = [&](int64_t small) { return constant(graph, static_cast<float>(small), {DType::kInt64, {}}); };
  if (number <= kBase) return exactly(number);
  const Value high = integers(graph, Opcode::kMul, {integer(graph, number / kBase), exactly(kBase)});
  return integers(graph, Opcode::kAdd, {high, exactly(number % kBase)});
}

}  // namespace

Value gather_axis(Graph& graph, Value x, Value indices, int64_t axis) {
  Value picked = gather(graph, move_axis(graph, x, axis, 0), indices);
  const auto index_rank = std::ssize(graph.shape(indices));
  for (int64_t i = 0; i < axis; ++i) picked = move_axis(graph, picked, index_rank + i, i);
  return picked;
}

Value flip(Graph& graph, Value x, int64_t axis) {
  const int64_t size = axis_size(graph, x, axis);
  if (size == 1) return x;
  if (size == 2) return concat(graph, {slice(graph, x, axis, 1, 1), slice(graph, x, axis, 0, 1)}, axis);
  const Value indices = integers(graph, Opcode::kSub, {integer(graph, size - 1), graph.add(Iota{.length = size})});
  return gather_axis(graph, x, indices, axis);
}

Value repeat_each(Graph& graph, Value x, int64_t axis, int64_t times) {
  const int64_t size = axis_size(graph, x, axis);
  Shape shape = graph.shape(x);
  Shape spread = shape;
  spread.insert(spread.begin() + axis + 1, 1);
  x = reshape(graph, x, spread);
  spread[axis + 1] = times;
  shape[axis] = size * times;
  return reshape(graph, broadcast(graph, x, spread), shape);
}

Value pad_reflect(Graph& graph, Value x, int64_t axis, int64_t before, int64_t after) {
  const int64_t size = axis_size(graph, x, axis);
  if (std::min(before, after) < 0 || std::max(before, after) >= size) {
    throw ShapeError(fmt::format("An axis of size {} cannot be reflected by {} and {}.", size, before, after));
  }
  std::vector<Value> parts{x};
  if (before > 0) parts.insert(parts.begin(), flip(graph, slice(graph, x, axis, 1, before), axis));
  if (after > 0) parts.push_back(flip(graph, slice(graph, x, axis, size - 1 - after, after), axis));
  return concat(graph, parts, axis);
}

Value pad_edge(Graph& graph, Value x, int64_t axis, int64_t before, int64_t after) {
  const int64_t size = axis_size(graph, x, axis);
  const auto repeated = [&](int64_t position, int64_t times) {
    Shape shape = graph.shape(x);
    shape[axis] = times;
    return broadcast(graph, slice(graph, x, axis, position, 1), shape);
  };
  std::vector<Value> parts{x};
  if (before != 0) parts.insert(parts.begin(), repeated(0, before));
  if (after != 0) parts.push_back(repeated(size - 1, after));
  return concat(graph, parts, axis);
}

}  // namespace headrace::build

#include "graph/layers.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "graph/build.h"

namespace headrace::build {
namespace {

// A copy of x's shape, which outlives the nodes added after it.
Shape shape_with_axes(const Graph& graph, Value x, int64_t least_rank) {
  if (std::ssize(graph.shape(x)) < least_rank) {
    throw ShapeError(fmt::format("{} has fewer than {} axes.", to_string(graph.type(x)), least_rank));
  }
  return graph.shape(x);
}

Value as_rows(Graph& graph, Value x, int64_t width) {
  return reshape(graph, x, {graph.type(x).elements() / width, width});
}

Value flattened(Graph& graph, Value x) { return x == kNoValue ? x : reshape(graph, x, {graph.type(x).elements()}); }

Shape joined(Shape front, const Shape& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

// [outer, inner]: two axes are enough for the common batches, and keep their strides.
Shape as_two_axes(const Shape& axes) {
  const int64_t inner = axes.empty() ? 1 : axes.back();
  return {element_count(axes) / inner, inner};
}

// Attention for heads wider than any kernel takes, as products on blocks of queries. Scores stay in float32; TF32 holds
// 16-bit operands exactly.
Value wide_attention(Graph& graph, Value query, Value key, Value value, float scale) {
  constexpr int64_t kMostScores = int64_t{1} << 24;
  const DType dtype = graph.dtype(query);
  const Shape shape = graph.shape(query);
  const int64_t block = std::max<int64_t>(kMostScores / (shape[0] * shape[1] * graph.shape(key)[2]), 1);
  const Value keys = permute(graph, cast(graph, key, DType::kFloat32), {0, 1, 3, 2});
  std::vector<Value> parts;
  for (int64_t first = 0; first < shape[2]; first += block) {
    const Value queries =
        cast(graph, slice(graph, query, 2, first, std::min(block, shape[2] - first)), DType::kFloat32);
    const Value products = matmul(graph, queries, keys, dtype != DType::kFloat32);
    const Value scores =
        apply(graph, Opcode::kMul, {products, constant(graph, scale, {DType::kFloat32, {}})}, DType::kFloat32);
    parts.push_back(matmul(graph, cast(graph, softmax(graph, scores, 3), dtype), value, false));
  }
  return concat(graph, parts, 2);
}

// The ops also take float32 weights for a 16-bit x, but only the passes of training may count on a kernel for that.
void require_one_dtype(const Graph& graph, Value x, Value weight, Value bias) {
  for (const Value row : {weight, bias}) {
    if (row != kNoValue && graph.dtype(row) != graph.dtype(x)) {
      throw ShapeError("A norm's weight and bias must have the dtype of its input.");
    }
  }
}

}  // namespace

Value linear(Graph& graph, Value x, Value weight, Value bias, bool allow_tf32) {
  Shape shape = shape_with_axes(graph, x, 1);
  const Value y =
      graph.add(Linear{.allow_tf32 = allow_tf32}, {as_rows(graph, x, shape.back()), weight, bias, kNoValue});
  shape.back() = graph.shape(y)[1];
  return reshape(graph, y, shape);
}

Value matmul(Graph& graph, Value a, Value b, bool allow_tf32) {
  const Shape a_shape = shape_with_axes(graph, a, 2);
  const Shape b_shape = shape_with_axes(graph, b, 2);
  const Shape batch = broadcast_shapes({a_shape.begin(), a_shape.end() - 2}, {b_shape.begin(), b_shape.end() - 2});
  const auto batched = [&](Value x, const Shape& shape) {
    const Shape matrix(shape.end() - 2, shape.end());
    return reshape(graph, broadcast(graph, x, joined(batch, matrix)), joined(as_two_axes(batch), matrix));
  };
  const Value y = graph.add(MatMul{.allow_tf32 = allow_tf32}, {batched(a, a_shape), batched(b, b_shape)});
  return reshape(graph, y, joined(batch, {a_shape[a_shape.size() - 2], b_shape.back()}));
}

Value conv2d(Graph& graph, Value x, Value weight, Value bias, const Conv2d& conv) {
  return move_axis(graph, graph.add(conv, {move_axis(graph, x, 1, 3), weight, bias, kNoValue, kNoValue}), 3, 1);
}

Value image_op(Graph& graph, Value x, const Op& resize_or_pool) {
  return move_axis(graph, graph.add(resize_or_pool, {move_axis(graph, x, 1, 3)}), 3, 1);
}

Value group_norm(Graph& graph, Value x, Value weight, Value bias, const GroupNorm& norm) {
  require_one_dtype(graph, x, weight, bias);
  const int64_t last = std::ssize(shape_with_axes(graph, x, 2)) - 1;
  const Value channels_last = move_axis(graph, x, 1, last);
  const Shape shape = graph.shape(channels_last);
  const int64_t positions = element_count(shape) / shape.front() / shape.back();
  const Value y =
      graph.add(norm, {reshape(graph, channels_last, {shape.front(), positions, shape.back()}), weight, bias});
  return move_axis(graph, reshape(graph, y, shape), last, 1);
}

Value layer_norm(Graph& graph, Value x, Value weight, Value bias, int64_t axis_count, const LayerNorm& norm) {
  require_one_dtype(graph, x, weight, bias);
  const Shape shape = shape_with_axes(graph, x, axis_count);
  const int64_t width = element_count({shape.end() - axis_count, shape.end()});
  const Value y = graph.add(norm, {as_rows(graph, x, width), flattened(graph, weight), flattened(graph, bias)});
  return reshape(graph, y, shape);
}

Value softmax(Graph& graph, Value x, int64_t axis) {
  const int64_t last = std::ssize(graph.shape(x)) - 1;
  const Value moved = move_axis(graph, x, axis, last);
  const Shape shape = graph.shape(moved);
  return move_axis(graph, reshape(graph, graph.add(Softmax{}, {as_rows(graph, moved, shape.back())}), shape), last,
                   axis);
}

Value reduce(Graph& graph, Value x, const Axes& axes, Reduce::Kind kind) {
  Axes kept = identity_axes(graph.type(x).rank());
  std::erase_if(kept, [&](int64_t axis) { return std::ranges::count(axes, axis) > 0; });
  const Shape shape = permuted(graph.shape(x), kept);
  const int64_t width = graph.type(x).elements() / element_count(shape);
  const Value rows = reshape(graph, permute(graph, x, joined(kept, axes)), joined(as_two_axes(shape), {width}));
  return reshape(graph, graph.add(Reduce{.kind = kind}, {rows}), shape);
}

Value attention(Graph& graph, Value query, Value key, Value value, Value mask, const Attention& attention) {
  if (const Shape shape = shape_with_axes(graph, query, 4);
      shape[3] > Attention::kMaxHeadSize && mask == kNoValue && !attention.causal &&
      is_compute_float(graph.dtype(query)) && graph.dtype(key) == graph.dtype(query) &&
      graph.type(key) == graph.type(value) && graph.type(key).rank() == 4) {
    return wide_attention(graph, query, key, value, attention.scale);
  }
  if (mask != kNoValue) {
    Shape scores = shape_with_axes(graph, query, 4);
    scores[3] = shape_with_axes(graph, key, 4)[2];
    mask = broadcast(graph, mask, scores);
  }
  const auto swapped = [&](Value x) { return permute(graph, x, {0, 2, 1, 3}); };
  return swapped(graph.add(attention, {swapped(query), swapped(key), swapped(value), mask}));
}

Value gather(Graph& graph, Value table, Value indices) {
  const Shape table_shape = shape_with_axes(graph, table, 1);
  const Shape entry(table_shape.begin() + 1, table_shape.end());
  const Shape shape = joined(graph.shape(indices), entry);
  const Value y = graph.add(Gather{}, {as_rows(graph, table, element_count(entry)), flattened(graph, indices)});
  return reshape(graph, y, shape);
}

Value gather_axis(Graph& graph, Value x, Value indices, int64_t axis) {
  Value picked = gather(graph, move_axis(graph, x, axis, 0), indices);
  const auto index_rank = std::ssize(graph.shape(indices));
  for (int64_t i = 0; i < axis; ++i) picked = move_axis(graph, picked, index_rank + i, i);
  return picked;
}

}  // namespace headrace::build

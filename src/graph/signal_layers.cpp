#include "graph/signal_layers.h"

#include <fmt/core.h>

#include "core/error.h"
#include "graph/build.h"
#include "graph/layers.h"

namespace headrace::build {
namespace {

// A copy of x's shape, which outlives the nodes added after it.
Shape shape_of_rank(const Graph& graph, Value x, size_t rank) {
  if (graph.type(x).rank() != rank) {
    throw ShapeError(fmt::format("{} does not have {} axes.", to_string(graph.type(x)), rank));
  }
  return graph.shape(x);
}

Value widened(Graph& graph, Value x) {
  return x != kNoValue && is_compute_float(graph.dtype(x)) ? cast(graph, x, DType::kFloat32) : x;
}

// Runs an op that takes [outer, length, inner] along one of x's axes.
Value along_axis(Graph& graph, Value x, int64_t axis, const Op& op) {
  Shape shape = graph.shape(x);
  if (axis < 0 || axis >= std::ssize(shape)) {
    throw ShapeError(fmt::format("{} has no axis {}.", to_string(graph.type(x)), axis));
  }
  const DType dtype = graph.dtype(x);
  const int64_t outer = element_count({shape.begin(), shape.begin() + axis});
  const Value wide = dtype == DType::kInt32 ? cast(graph, x, DType::kInt64) : widened(graph, x);
  const Value y =
      graph.add(op, {reshape(graph, wide, {outer, shape[axis], element_count(shape) / outer / shape[axis]})});
  shape[axis] = graph.shape(y)[1];
  return cast(graph, reshape(graph, y, shape), dtype);
}

// [in, out / groups, taps] -> [out, in / groups, taps]
Value swap_channels(Graph& graph, Value weight, int64_t groups) {
  const Shape shape = shape_of_rank(graph, weight, 3);
  if (groups == 1) return permute(graph, weight, {1, 0, 2});
  if (groups < 1 || shape[0] % groups != 0) {
    throw ShapeError(fmt::format("{} channels do not divide into {} groups.", shape[0], groups));
  }
  const Value grouped = reshape(graph, weight, {groups, shape[0] / groups, shape[1], shape[2]});
  return reshape(graph, permute(graph, grouped, {0, 2, 1, 3}), {groups * shape[1], shape[0] / groups, shape[2]});
}

// 16-bit convolutions are images of one row, since those kernels multiply in 16 bits.
Value conv1d_as_image(Graph& graph, Value x, Value weight, Value bias, const Conv1d& conv) {
  const auto one_row = [&](Value tensor) {
    const Shape shape = shape_of_rank(graph, tensor, 3);
    return reshape(graph, tensor, {shape[0], shape[1], 1, shape[2]});
  };
  const Value y = conv2d(graph, one_row(x), one_row(weight), bias,
                         {.stride = {1, conv.stride},
                          .dilation = {1, conv.dilation},
                          .pad_before = {0, conv.pad_before},
                          .pad_after = {0, conv.pad_after},
                          .groups = conv.groups});
  const Shape shape = graph.shape(y);
  return reshape(graph, y, {shape[0], shape[1], shape[3]});
}

}  // namespace

Value conv1d(Graph& graph, Value x, Value weight, Value bias, const Conv1d& conv) {
  const DType dtype = graph.dtype(x);
  if (graph.dtype(weight) != dtype || (bias != kNoValue && graph.dtype(bias) != dtype)) {
    throw ShapeError(fmt::format("A convolution of {} needs a weight and bias of that dtype.", name_of(dtype)));
  }
  if (dtype != DType::kFloat32 && !conv.transposed) return conv1d_as_image(graph, x, weight, bias, conv);
  std::vector<Value> operands(Conv1d::kOperandCount, kNoValue);
  operands[Conv1d::kX] = move_axis(graph, widened(graph, x), 1, 2);
  operands[Conv1d::kWeight] = conv.transposed ? swap_channels(graph, widened(graph, weight), conv.groups) : weight;
  operands[Conv1d::kBias] = widened(graph, bias);
  return move_axis(graph, cast(graph, graph.add(conv, std::move(operands)), dtype), 2, 1);
}

LstmResult lstm(Graph& graph, Value x, std::span<const LstmDirection> directions, const Lstm& lstm, bool allow_tf32) {
  const Shape shape = shape_of_rank(graph, x, 3);
  const DType dtype = graph.dtype(x);
  std::vector<Value> operands;
  for (const LstmDirection& direction : directions) {
    operands.push_back(linear(graph, widened(graph, x), widened(graph, direction.input_weight),
                              widened(graph, direction.input_bias), allow_tf32));
    for (const Value operand : {direction.hidden_weight, direction.hidden_bias, direction.hidden, direction.cell}) {
      operands.push_back(widened(graph, operand));
    }
  }
  const Value states = cast(graph, graph.add(lstm, std::move(operands)), dtype);
  const int64_t steps = shape[0];
  const int64_t size = graph.shape(states)[2] / std::ssize(directions);
  std::vector<Value> hidden;
  std::vector<Value> cell;
  for (int64_t i = 0; i < std::ssize(directions); ++i) {
    const Value own = slice(graph, states, 2, i * size, size);
    hidden.push_back(slice(graph, own, 0, i > 0 || lstm.reversed ? 0 : steps - 1, 1));
    cell.push_back(slice(graph, own, 0, steps, 1));
  }
  return {slice(graph, states, 0, 0, steps), concat(graph, hidden, 0), concat(graph, cell, 0)};
}

Value resize_linear(Graph& graph, Value x, int64_t axis, const ResizeLinear& resize) {
  return along_axis(graph, x, axis, resize);
}

Value cumulative_sum(Graph& graph, Value x, int64_t axis, const CumulativeSum& sum) {
  return along_axis(graph, x, axis, sum);
}

Value noise(Graph& graph, Value seed, const Shape& shape, Noise::Kind kind, int64_t stream) {
  return reshape(graph, graph.add(Noise{.kind = kind, .length = element_count(shape), .stream = stream}, {seed}),
                 shape);
}

}  // namespace headrace::build

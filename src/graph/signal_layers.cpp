#include "graph/signal_layers.h"

#include <fmt/core.h>

#include <numbers>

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

Value floats(Graph& graph, Opcode opcode, const std::vector<Value>& operands) {
  return apply(graph, opcode, operands, DType::kFloat32);
}

Value number(Graph& graph, double value) { return constant(graph, static_cast<float>(value), {DType::kFloat32, {}}); }

Value counting(Graph& graph, const Shape& shape) {
  return reshape(graph, graph.add(Iota{.length = element_count(shape)}), shape);
}

int64_t bin_count(const Framing& framing) { return framing.one_sided ? framing.length / 2 + 1 : framing.length; }

// [bins, 2, length]: the cosine and the negated sine of each bin's wave, times the window.
Value windowed_waves(Graph& graph, Value window, const Framing& framing) {
  using enum Opcode;
  if (framing.length < 1 || framing.length > kMaxFrameLength) {
    throw ShapeError(fmt::format("A frame of {} samples is outside 1 to {}.", framing.length, kMaxFrameLength));
  }
  const auto length = static_cast<double>(framing.length);
  const Value period = number(graph, length);
  const Value count =
      floats(graph, kMul, {counting(graph, {bin_count(framing), 1, 1}), counting(graph, {framing.length})});
  const Value turns = floats(graph, kRound, {floats(graph, kDiv, {count, period})});
  const Value rest = floats(graph, kSub, {floats(graph, kMul, {turns, period}), count});
  const Value angle = floats(graph, kMul, {rest, number(graph, 2 * std::numbers::pi / length)});
  // The real bins' imaginary parts must be exactly zero, or the phase of a negative one jumps between pi and -pi.
  const Value is_half_turn = floats(graph, kEqual, {floats(graph, kAbs, {rest}), number(graph, length / 2)});
  const Value sine = floats(graph, kSelect, {is_half_turn, number(graph, 0), floats(graph, kSin, {angle})});
  const Value waves = floats(graph, kSelect, {counting(graph, {2, 1}), sine, floats(graph, kCos, {angle})});
  return window == kNoValue ? waves : floats(graph, kMul, {waves, reshape(graph, window, {framing.length})});
}

Value plain_conv(Graph& graph, Value x, Value weight, const Conv1d& conv) {
  std::vector<Value> operands(Conv1d::kOperandCount, kNoValue);
  operands[Conv1d::kX] = widened(graph, x);
  operands[Conv1d::kWeight] = weight;
  return graph.add(conv, std::move(operands));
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

Value stft(Graph& graph, Value signal, Value window, const Framing& framing) {
  const Shape shape = shape_of_rank(graph, signal, 2);
  const int64_t bins = bin_count(framing);
  const Value waves = reshape(graph, windowed_waves(graph, window, framing), {2 * bins, 1, framing.length});
  const Value y = plain_conv(graph, reshape(graph, signal, {shape[0], shape[1], 1}), waves, {.stride = framing.hop});
  return reshape(graph, cast(graph, y, graph.dtype(signal)), {shape[0], graph.shape(y)[1], bins, 2});
}

Value inverse_stft(Graph& graph, Value spectrum, Value window, const Framing& framing) {
  using enum Opcode;
  const Shape shape = shape_of_rank(graph, spectrum, 4);
  const int64_t bins = bin_count(framing);
  if (!framing.one_sided || shape[2] != bins || shape[3] != 2) {
    throw ShapeError(
        fmt::format("{} is not one side of frames of {}.", to_string(graph.type(spectrum)), framing.length));
  }
  // Each bin but the real ones also stands for its mirror image.
  const auto length = static_cast<double>(framing.length);
  const Value bin = counting(graph, {bins, 1, 1});
  const Value mirrored = floats(graph, kAnd, {bin, floats(graph, kNotEqual, {bin, number(graph, length / 2)})});
  const Value share = floats(graph, kSelect, {mirrored, number(graph, 2 / length), number(graph, 1 / length)});
  const Value waves = floats(graph, kMul, {windowed_waves(graph, window, framing), share});
  const Conv1d overlap{.stride = framing.hop, .transposed = true};
  const Value sums = plain_conv(graph, reshape(graph, spectrum, {shape[0], shape[1], 2 * bins}),
                                reshape(graph, waves, {1, 2 * bins, framing.length}), overlap);
  const Value squares =
      window == kNoValue ? broadcast(graph, number(graph, 1), {framing.length}) : floats(graph, kMul, {window, window});
  const Value envelope = plain_conv(graph, constant(graph, 1, {DType::kFloat32, {1, shape[1], 1}}),
                                    reshape(graph, squares, {1, 1, framing.length}), overlap);
  const Value y = apply(graph, kDiv, {sums, envelope}, graph.dtype(spectrum));
  return reshape(graph, y, {shape[0], graph.shape(y)[1]});
}

}  // namespace headrace::build

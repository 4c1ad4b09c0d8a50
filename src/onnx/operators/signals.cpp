// Ops along a sequence: LSTM and STFT.
#include <cmath>
#include <numbers>

#include "graph/signal_layers.h"
#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

enum LstmInput : size_t { kX, kWeight, kRecurrence, kBias, kLengths, kHidden, kCell, kPeepholes };

Tensor lstm(Call& call) {
  const bool batch_first = call.node().integer("layout", 0) != 0;
  const auto swapped = [&](const Tensor& x) { return x && batch_first ? call.permute(x, {1, 0, 2}) : x; };
  const std::string_view direction = call.node().text("direction", "forward");
  const int64_t count = direction == "bidirectional" ? 2 : 1;
  const Tensor x = swapped(call.in(kX));
  expect(x.rank() == 3 && call.in(kRecurrence).rank() == 3, "Its input and weights must have three axes.");
  const int64_t steps = x.size(0);
  const int64_t batch = x.size(1);
  const int64_t size = call.in(kRecurrence).size(2);
  if (call.optional(kLengths)) {
    const Tensor whole = Tensor::filled(DType::kInt64, {}, static_cast<double>(steps));
    expect(Call::uniform_number(call.compare(Opcode::kEqual, call.fetch(call.in(kLengths)), whole)) == 1,
           "Sequences of different lengths in one batch are not supported. Run them one at a time.");
  }
  // One direction's share of a tensor, or one half of that.
  const auto part = [&](const Tensor& all, int64_t index, const Dims& shape, int64_t half = -1) {
    if (!all) return kNoValue;
    expect(all.shape() == Dims{count} + shape, "A weight, bias or state has the wrong shape.");
    const Tensor own = call.reshape(call.slice(all, 0, index, 1), shape);
    return call.value(half < 0 ? own : call.slice(own, 0, half * 4 * size, 4 * size));
  };
  const auto state = [&](LstmInput input, int64_t index) {
    const bool is_zero = Call::uniform_number(call.optional(input)) == 0;
    return is_zero ? kNoValue : part(swapped(call.optional(input)), index, {batch, size});
  };
  std::vector<build::LstmDirection> directions;
  for (int64_t i = 0; i < count; ++i) {
    directions.push_back({.input_weight = part(call.in(kWeight), i, {4 * size, x.size(2)}),
                          .hidden_weight = part(call.in(kRecurrence), i, {4 * size, size}),
                          .input_bias = part(call.optional(kBias), i, {8 * size}, 0),
                          .hidden_bias = part(call.optional(kBias), i, {8 * size}, 1),
                          .hidden = state(kHidden, i),
                          .cell = state(kCell, i)});
  }
  const Lstm op{
      .input_gate = 0, .forget_gate = 2, .cell_gate = 3, .output_gate = 1, .reversed = direction == "reverse"};
  const build::LstmResult result = build::lstm(call.graph(), call.value(x), directions, op, call.allow_tf32);
  call.set(1, swapped(call.wrap(result.hidden)));
  call.set(2, swapped(call.wrap(result.cell)));
  const Tensor y = call.reshape(call.wrap(result.sequence), {steps, batch, count, size});
  return call.permute(y, batch_first ? Dims{1, 0, 2, 3} : Dims{0, 2, 1, 3});
}

std::string refuse_lstm(const NetworkNode& node) {
  const std::string_view direction = node.text("direction", "forward");
  if (direction != "forward" && direction != "reverse" && direction != "bidirectional") {
    return "in direction " + printable(direction);
  }
  if (node.input(kPeepholes) != kNoSlot) return "with peepholes";
  if (node.integer("input_forget", 0) != 0) return "with input_forget";
  if (const Attribute* activations = node.find("activations")) {
    for (size_t i = 0; i < activations->texts.size(); ++i) {
      if (activations->texts[i] != (i % 3 == 0 ? "Sigmoid" : "Tanh")) return "with other activations";
    }
  }
  return "";
}

// float32 [bins, 2, length]: the cosine and the negated sine of each bin's wave. Quarter turns are exact, so that the
// real bins have no imaginary part.
Tensor waves(int64_t bins, int64_t length) {
  std::vector<std::array<float, 2>> turn(length);
  for (int64_t i = 0; i < length; ++i) {
    const double angle = -2 * std::numbers::pi * static_cast<double>(i) / static_cast<double>(length);
    const auto exact = [&](double x) { return static_cast<float>(4 * i % length == 0 ? std::round(x) : x); };
    turn[i] = {exact(std::cos(angle)), exact(std::sin(angle))};
  }
  Tensor result = Tensor::allocate(DType::kFloat32, {bins, 2, length});
  auto* next = result.data<float>();
  for (int64_t row = 0; row < 2 * bins; ++row) {
    for (int64_t i = 0; i < length; ++i) *next++ = turn[row / 2 * i % length][row % 2];
  }
  return result;
}

// A strided convolution with the windowed waves.
Tensor stft(Call& call) {
  constexpr int64_t kMaxFrameLength = 4096;  // The waves take its square.
  const Tensor& signal = call.in(0);
  const Tensor& window = call.optional(2);
  expect(is_compute_float(signal.dtype()) && (signal.rank() == 2 || (signal.rank() == 3 && signal.size(2) == 1)),
         "Only real signals in float32 or 16 bits are supported, as [batch, samples, 1].");
  const int64_t hop = call.integer(1);
  const int64_t length = call.optional(3) ? call.integer(3) : window ? window.elements() : signal.size(1);
  expect(length >= 1 && length <= kMaxFrameLength && (!window || window.shape() == Dims{length}),
         "A frame must have 1 to 4096 samples, and as many as the window.");
  const int64_t bins = call.node().integer("onesided", 1) != 0 ? length / 2 + 1 : length;
  const Tensor basis = window ? call.apply(Opcode::kMul, waves(bins, length), window) : waves(bins, length);
  const Tensor weight = call.reshape(basis, {2 * bins, 1, length});
  const Tensor x = call.reshape(call.cast(signal, DType::kFloat32), {signal.size(0), 1, signal.size(1)});
  const Tensor y = call.wrap(build::conv1d(call.graph(), call.value(x), call.value(weight), kNoValue, {.stride = hop}));
  return call.cast(call.reshape(call.permute(y, {0, 2, 1}), {y.size(0), y.size(2), bins, 2}), signal.dtype());
}

constexpr Operator kOperators[] = {
    {"LSTM", lstm, "activations direction hidden_size input_forget layout", Operator::Kind::kHeavy, refuse_lstm},
    {"STFT", stft, "onesided", Operator::Kind::kHeavy},
};

}  // namespace

std::span<const Operator> signals() { return kOperators; }

}  // namespace headrace::onnx::operators

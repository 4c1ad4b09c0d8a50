// The layers of speech models, in the conventions that PyTorch and ONNX share. Optional operands may be kNoValue.
// They take any compute float dtype, and widen to float32 where the ops need that.
#pragma once

#include <span>

#include "graph/graph.h"

namespace headrace::build {

// x [batch, in, length], weight [out, in / groups, taps] -> [batch, out, out_length]
// If conv.transposed, the weight is [in, out / groups, taps], and output padding is taken off conv.pad_after.
Value conv1d(Graph& graph, Value x, Value weight, Value bias, const Conv1d& conv);

struct LstmDirection {
  Value input_weight = kNoValue, hidden_weight = kNoValue;  // [4 * size, in] and [4 * size, size]
  Value input_bias = kNoValue, hidden_bias = kNoValue;      // [4 * size], optional
  Value hidden = kNoValue, cell = kNoValue;                 // [batch, size], optional
};

struct LstmResult {
  Value sequence;      // [steps, batch, directions * size]
  Value hidden, cell;  // [directions, batch, size]
};

// One layer. x [steps, batch, in]
LstmResult lstm(Graph& graph, Value x, std::span<const LstmDirection> directions, const Lstm& lstm, bool allow_tf32);

Value resize_linear(Graph& graph, Value x, int64_t axis, const ResizeLinear& resize);
// Also takes int32.
Value cumulative_sum(Graph& graph, Value x, int64_t axis, const CumulativeSum& sum = {});
// seed is a rank-0 int64, such as Graph::add_number gives. Each draw in a graph needs a stream of its own.
Value noise(Graph& graph, Value seed, const Shape& shape, Noise::Kind kind, int64_t stream);

}  // namespace headrace::build

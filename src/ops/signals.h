// Ops on float32 sequences. Those with channels have them last.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// x [batch, length, in], weight [out, in / groups, taps] with any strides, bias [out]?, factors [batch, 3, in]?,
// frequency [in]?, amplitude [in]?, residual?, addend?
//   -> (activation(conv(u) + bias) + residual + addend) * scale, [batch, out_length, out]
// u is x after these steps, and then padded with zeros:
//   with factors, as NormFactors gives them   u = (u - mean) * factor + offset
//   with a frequency and an amplitude (snake) u = u + amplitude * sin(frequency * u)^2
//   always (leaky ReLU)                       u = u < 0 ? u * negative_slope : u
struct Conv1d : RowOp {
  static constexpr std::string_view kName = "conv1d";
  enum Operand : size_t { kX, kWeight, kBias, kFactors, kFrequency, kAmplitude, kResidual, kAddend, kOperandCount };
  int64_t stride = 1, dilation = 1, pad_before = 0, pad_after = 0, groups = 1;
  // Tap j of u[i] then adds to result i * stride + j * dilation - pad_before, so padding crops the result. A negative
  // pad_after lengthens it.
  bool transposed = false;
  float negative_slope = 1;
  Activation activation = Activation::kNone;
  float scale = 1;
  bool allow_tf32 = false;

  auto fields() const {
    return std::tie(stride, dilation, pad_before, pad_after, groups, transposed, negative_slope, activation, scale,
                    allow_tf32);
  }
  TensorType infer(OperandTypes operands) const;
  static bool needs_rows(size_t operand) { return operand != kWeight; }
  static bool may_overwrite(size_t operand) { return operand == kResidual || operand == kAddend; }
};

// x [batch, length, channels], then with any strides gain [batch, channels]?, shift [batch, channels]?
//   -> [batch, 3, channels]: each channel's mean, (base_gain + gain) / deviation, and shift
// What an instance norm with style needs to know before it touches an element. Operands left out count as zero.
struct NormFactors : RowOp {
  static constexpr std::string_view kName = "norm_factors";
  enum Operand : size_t { kX, kGain, kShift };
  enum Row : int64_t { kMean, kFactor, kOffset, kRowCount };
  float epsilon = 1e-5F;
  float base_gain = 1;

  auto fields() const { return std::tie(epsilon, base_gain); }
  static TensorType infer(OperandTypes operands);
  static bool needs_rows(size_t operand) { return operand == kX; }
};

// The recurrence of one LSTM layer. For each of one or two directions: the input's share of the gates
// [steps, batch, 4 * size], weight [4 * size, size], bias [4 * size]?, first hidden and cell states [batch, size]?
//   -> [steps + 1, batch, directions * size]: the hidden state at each step, and then the last cell state
struct Lstm : RowOp {
  static constexpr std::string_view kName = "lstm";
  enum Operand : size_t { kGates, kWeight, kBias, kHidden, kCell, kOperandsPerDirection };
  static constexpr size_t operand(size_t direction, Operand which) { return direction * kOperandsPerDirection + which; }
  // Which quarter of the gates is which. The defaults are PyTorch's; ONNX has 0, 2, 3, 1.
  int64_t input_gate = 0, forget_gate = 1, cell_gate = 2, output_gate = 3;
  bool reversed = false;  // The first direction runs from the last step to the first. A second one always does.

  auto fields() const { return std::tie(input_gate, forget_gate, cell_gate, output_gate, reversed); }
  TensorType infer(OperandTypes operands) const;
};

// x [outer, length, inner] -> [outer, size, inner]
// Result i lies between the two elements around (i + centre) * multiplier / divisor - centre, clamped to x. That is
// computed in float32, where it matters that PyTorch multiplies and ONNX divides.
struct ResizeLinear : StridedOp {
  static constexpr std::string_view kName = "resize_linear";
  int64_t size = 1;
  float centre = 0.5F, multiplier = 1, divisor = 1;

  auto fields() const { return std::tie(size, centre, multiplier, divisor); }
  TensorType infer(OperandTypes operands) const;
};

// x [outer, length, inner], float32 or int64 -> the running sums along the middle axis, added in order
struct CumulativeSum : StridedOp {
  static constexpr std::string_view kName = "cumulative_sum";
  bool wide = false;  // The running sum of floats is a float64, as in PyTorch on a CPU.

  auto fields() const { return std::tie(wide); }
  static TensorType infer(OperandTypes operands);
};

// seed, a rank-0 int64 -> float32 [length], standard normal or uniform on [0, 1)
// Element i depends only on the seed, the stream and i, and is the same on every device but for rounding.
struct Noise : RowOp {
  static constexpr std::string_view kName = "noise";
  enum class Kind : uint8_t { kNormal, kUniform };
  Kind kind = Kind::kNormal;
  int64_t length = 1;
  int64_t stream = 0;  // Tells the draws of one graph apart.

  auto fields() const { return std::tie(kind, length, stream); }
  TensorType infer(OperandTypes operands) const;
};

}  // namespace headrace

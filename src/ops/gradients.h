// Ops that only training uses. `dy` is the gradient of the forward op's result.
//
// Each is also a small graph of ordinary ops, which gradients/expand.h builds. A back end needs a kernel for none of
// them, and names those that it has in Capabilities::has_kernel.
#pragma once

#include "ops/images.h"

namespace headrace {

// x -> x, through which no gradient flows.
struct Detach : StridedOp {
  static constexpr std::string_view kName = "detach";

  static auto fields() { return std::tie(); }
  static TensorType infer(OperandTypes operands);
};

// weight [out, in, taps_h, taps_w], a compute float with any strides -> `dtype` [out, taps_h, taps_w, in]
// If transposed, the result is [in, taps_h, taps_w, out] with the taps in reverse order on both axes: the weight that
// takes dy to the gradient of x.
struct PackWeight : RowOp {
  static constexpr std::string_view kName = "pack_weight";
  DType dtype = DType::kFloat32;
  bool transposed = false;

  auto fields() const { return std::tie(dtype, transposed); }
  TensorType infer(OperandTypes operands) const;
  static bool needs_rows(size_t /*operand*/) { return false; }
};

// Up to kMaxParts float32 vectors, each a multiple of kLengthMultiple long -> all of them end to end, as `dtype`.
struct GroupedCast : RowOp {
  static constexpr std::string_view kName = "grouped_cast";
  static constexpr size_t kMaxParts = 128;
  static constexpr int64_t kLengthMultiple = 8;
  DType dtype = DType::kFloat16;

  auto fields() const { return std::tie(dtype); }
  TensorType infer(OperandTypes operands) const;
};

// x [batch, h, w, in], dy [batch, out_h, out_w, out] -> `dtype` [out, in * taps_h * taps_w], as PyTorch orders a
// weight. The gradient of the weight of a Conv2d with one group. A Linear is one line of pixels with one tap. Sums are
// float32. They are rounded to x's dtype before they are stored, and so overflow where PyTorch's do.
struct WeightGradient : RowOp {
  static constexpr std::string_view kName = "weight_gradient";
  enum Operand : size_t { kX, kDy };
  Size2d taps{1, 1}, stride{1, 1}, dilation{1, 1}, pad_before{0, 0};  // What a window has outside x is zero.
  DType dtype = DType::kFloat32;                                      // x's, or float32.
  bool allow_tf32 = false;

  auto fields() const { return std::tie(taps, stride, dilation, pad_before, dtype, allow_tf32); }
  TensorType infer(OperandTypes operands) const;
};

// x [batch, rows, width], a compute float -> `dtype` [batch, width]. Sums are rounded as in WeightGradient.
struct ColumnSums : RowOp {
  static constexpr std::string_view kName = "column_sums";
  DType dtype = DType::kFloat32;

  auto fields() const { return std::tie(dtype); }
  TensorType infer(OperandTypes operands) const;
};

// The two steps of a GroupNorm's gradient. With n the normalised x, dz = dy * activation'(n * weight + bias).
// x and dy [batch, positions, channels], weight?, bias?, and x's GroupMoments
//   -> float32 [batch, 2, channels]: the sums over positions of dz and of dz * n.
struct GroupNormSums : RowOp {
  static constexpr std::string_view kName = "group_norm_sums";
  enum Operand : size_t { kX, kDy, kWeight, kBias, kMoments };
  int64_t groups = 1;
  float epsilon = 1e-5F;
  Activation activation = Activation::kNone;

  auto fields() const { return std::tie(groups, epsilon, activation); }
  TensorType infer(OperandTypes operands) const;
};

// The same operands, then their GroupNormSums and a residual? -> the gradient of x, plus the residual.
struct GroupNormGradient : RowOp {
  static constexpr std::string_view kName = "group_norm_gradient";
  enum Operand : size_t { kX, kDy, kWeight, kBias, kMoments, kSums, kResidual };
  int64_t groups = 1;
  float epsilon = 1e-5F;
  Activation activation = Activation::kNone;

  auto fields() const { return std::tie(groups, epsilon, activation); }
  TensorType infer(OperandTypes operands) const;
  static bool may_overwrite(size_t operand) { return operand == kDy || operand == kResidual; }
};

// Of a LayerNorm with no activation, by deviation.
// x and dy [rows, width] -> float32 [parts, 2, width]: the sums of dy and of dy * n over each `part_rows` rows.
struct LayerNormSums : RowOp {
  static constexpr std::string_view kName = "layer_norm_sums";
  enum Operand : size_t { kX, kDy };
  float epsilon = 1e-5F;
  bool centered = true;
  int64_t part_rows = 1;  // The last part may have fewer.

  auto fields() const { return std::tie(epsilon, centered, part_rows); }
  TensorType infer(OperandTypes operands) const;
};

// x and dy [rows, width], weight [width]?, residual? -> the gradient of x, plus the residual.
struct LayerNormGradient : RowOp {
  static constexpr std::string_view kName = "layer_norm_gradient";
  enum Operand : size_t { kX, kDy, kWeight, kResidual };
  float epsilon = 1e-5F;
  bool centered = true;

  auto fields() const { return std::tie(epsilon, centered); }
  static TensorType infer(OperandTypes operands);
  static bool may_overwrite(size_t operand) { return operand == kDy || operand == kResidual; }
};

// An Attention's query, key, value and mask?, its result, and dy -> [batch * (queries + 2 * keys), heads, size]:
// the gradients of the query, the key and the value, one after another, each with its first two axes merged.
// The forward op keeps no statistics, so a kernel works out the softmax's own.
struct AttentionGradient : RowOp {
  static constexpr std::string_view kName = "attention_gradient";
  enum Operand : size_t { kQuery, kKey, kValue, kMask, kResult, kDy };
  float scale = 1;
  bool causal = false;

  auto fields() const { return std::tie(scale, causal); }
  TensorType infer(OperandTypes operands) const;
  static bool needs_rows(size_t operand) { return operand != kMask; }
};

}  // namespace headrace

// Matrix products. All operands share one compute float dtype; sums and epilogues are float32.
// `allow_tf32` lets a back end round float32 operands to TF32.
// `allow_fp8` lets it round 16-bit operands to scaled 8-bit floats, which loses accuracy.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// x [rows, in], weight [out, in], bias [out]?, residual? -> [rows, out]
// With y = x weight^T + bias, the result is activation(y) + residual.
// If gated, it is y[:, :out/2] * activation(y[:, out/2:]) + residual, of shape [rows, out/2]: GEGLU and SwiGLU.
// Where Capabilities::scales_linears allows it, a fifth operand, one row of the result, multiplies each row before the
// residual is added: the gate of a diffusion transformer's block.
struct Linear : RowOp {
  static constexpr std::string_view kName = "linear";
  enum Operand : size_t { kX, kWeight, kBias, kResidual, kScale };
  Activation activation = Activation::kNone;
  bool gated = false;
  bool allow_tf32 = false;
  bool allow_fp8 = false;

  auto fields() const { return std::tie(activation, gated, allow_tf32, allow_fp8); }
  TensorType infer(OperandTypes operands) const;
  static bool may_overwrite(size_t operand) { return operand == kResidual; }
};

// x [rows, in], then weight [out_i, in] and bias [out_i]? for each part -> [rows, sum of out_i]
// Several Linears on one input, side by side, with each weight read where it lies.
struct GroupedLinear : RowOp {
  static constexpr std::string_view kName = "grouped_linear";
  static constexpr size_t kX = 0;
  static constexpr size_t weight(size_t part) { return 1 + 2 * part; }
  static constexpr size_t bias(size_t part) { return 2 + 2 * part; }
  static constexpr size_t parts(size_t operand_count) { return operand_count / 2; }
  bool allow_tf32 = false;
  bool allow_fp8 = false;

  auto fields() const { return std::tie(allow_tf32, allow_fp8); }
  static TensorType infer(OperandTypes operands);
};

// a [outer, inner, m, k], b [outer, inner, k, n], both with any strides -> [outer, inner, m, n]
struct MatMul : RowOp {
  static constexpr std::string_view kName = "matmul";
  enum Operand : size_t { kA, kB };
  bool allow_tf32 = false;

  auto fields() const { return std::tie(allow_tf32); }
  static TensorType infer(OperandTypes operands);
  static bool needs_rows(size_t /*operand*/) { return false; }
};

}  // namespace headrace

// Normalisations. All operands share one compute float dtype. Statistics are float32 or better, and stay accurate when
// the mean is far larger than the deviation.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// x [batch, positions, channels], weight [channels]?, bias [channels]? -> activation(normalised * weight + bias)
struct GroupNorm : RowOp {
  static constexpr std::string_view kName = "group_norm";
  enum Operand : size_t { kX, kWeight, kBias };
  int64_t groups = 1;
  float epsilon = 1e-5F;
  Activation activation = Activation::kNone;

  auto fields() const { return std::tie(groups, epsilon, activation); }
  TensorType infer(OperandTypes operands) const;
  static bool may_overwrite(size_t operand) { return operand == kX; }
};

// x [rows, width], weight [width]?, bias [width]? -> activation(normalised * weight + bias)
struct LayerNorm : RowOp {
  static constexpr std::string_view kName = "layer_norm";
  enum Operand : size_t { kX, kWeight, kBias };
  float epsilon = 1e-5F;
  bool centered = true;      // Without it the mean is taken as zero: RMS norm.
  bool unit_length = false;  // Divides by max(the row's length, epsilon) instead of by its deviation.
  Activation activation = Activation::kNone;

  auto fields() const { return std::tie(epsilon, centered, unit_length, activation); }
  static TensorType infer(OperandTypes operands);
  static bool may_overwrite(size_t operand) { return operand == kX; }
};

}  // namespace headrace

// Normalisations. All operands share one compute float dtype. Statistics are float32 or better, and stay accurate when
// the mean is far larger than the deviation.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// x [batch, positions, channels] -> float32 [batch, 1, groups, 3]: each group's count of elements, mean and variance.
struct GroupMoments : RowOp {
  static constexpr std::string_view kName = "group_moments";
  enum Moment : int64_t { kCount, kMean, kVariance, kMomentCount };
  int64_t groups = 1;

  auto fields() const { return std::tie(groups); }
  TensorType infer(OperandTypes operands) const;
};

// x [batch, positions, channels], weight [channels]?, bias [channels]? -> activation(normalised * weight + bias)
// The weight and bias have x's dtype; both may be float32 in training on CUDA and the CPU, and wherever
// Capabilities::has_kernel says so. So too for LayerNorm.
// Where x is a strip of an image, a fourth operand holds the GroupMoments of all the image's strips, float32
// [batch, strips, groups, 3], and the statistics are theirs together.
struct GroupNorm : RowOp {
  static constexpr std::string_view kName = "group_norm";
  enum Operand : size_t { kX, kWeight, kBias, kMoments };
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

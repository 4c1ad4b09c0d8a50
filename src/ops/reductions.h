// Ops along the last axis of a matrix.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// x [rows, width], a compute float -> the same. A row that is all -inf gives NaN, as in PyTorch.
struct Softmax : RowOp {
  static constexpr std::string_view kName = "softmax";

  static auto fields() { return std::tie(); }
  static TensorType infer(OperandTypes operands);
  static bool may_overwrite(size_t /*operand*/) { return true; }
};

// x [outer, inner, width], a compute float or int64, with any strides -> [outer, inner]
// The result has x's dtype, except that kArgMax gives the int64 position of the first maximum. NaN beats every number
// in kMax, kMin and kArgMax. kMean is for floats.
struct Reduce : StridedOp {
  static constexpr std::string_view kName = "reduce";
  enum class Kind : uint8_t { kSum, kMean, kMax, kMin, kArgMax };
  Kind kind = Kind::kSum;

  auto fields() const { return std::tie(kind); }
  TensorType infer(OperandTypes operands) const;
};

}  // namespace headrace

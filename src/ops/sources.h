// Ops with no operand.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// A tensor that the caller owns. Its address is given at run time.
struct Input : StridedOp {
  static constexpr std::string_view kName = "input";
  int64_t index = 0;
  Layout layout;
  // Usually at the same address from call to call, as a weight is, so a recording may refer to it.
  bool stable = false;

  auto fields() const {
    return std::tie(index, layout.dtype, layout.shape, layout.strides, layout.alignment_bytes, stable);
  }
  TensorType infer(OperandTypes operands) const;
};

// A rank-0 float32, float64 or int64 whose value is given at run time, so that changing it keeps the plan.
struct Number : StridedOp {
  static constexpr std::string_view kName = "number";
  int64_t index = 0;
  DType dtype = DType::kFloat32;

  auto fields() const { return std::tie(index, dtype); }
  TensorType infer(OperandTypes operands) const;
};

// -> int64 [length]: 0, 1, 2, ...
struct Iota : RowOp {
  static constexpr std::string_view kName = "iota";
  int64_t length = 1;

  auto fields() const { return std::tie(length); }
  TensorType infer(OperandTypes operands) const;
};

}  // namespace headrace

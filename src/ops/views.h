// Ops that compute nothing. The planner turns them into strides, so no back end sees them.
#pragma once

#include "ops/op_base.h"

namespace headrace {

struct Reshape : StridedOp {
  static constexpr std::string_view kName = "reshape";
  Shape shape;

  auto fields() const { return std::tie(shape); }
  TensorType infer(OperandTypes operands) const;
};

// Axis i of the result is axis order[i] of the operand.
struct Permute : StridedOp {
  static constexpr std::string_view kName = "permute";
  Axes order;

  auto fields() const { return std::tie(order); }
  TensorType infer(OperandTypes operands) const;
};

struct Slice : StridedOp {
  static constexpr std::string_view kName = "slice";
  int64_t axis = 0, start = 0, length = 1, step = 1;

  auto fields() const { return std::tie(axis, start, length, step); }
  TensorType infer(OperandTypes operands) const;
};

struct Broadcast : StridedOp {
  static constexpr std::string_view kName = "broadcast";
  Shape shape;

  auto fields() const { return std::tie(shape); }
  TensorType infer(OperandTypes operands) const;
};

}  // namespace headrace

// Ops that move elements, of any dtype, and keep their bits.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// x -> x, in other memory. The planner makes it to change a layout. One that a front end makes gets a buffer of its
// own, so that a part of a large tensor can be kept without keeping any more than that part.
struct Copy : StridedOp {
  static constexpr std::string_view kName = "copy";

  static auto fields() { return std::tie(); }
  static TensorType infer(OperandTypes operands);
};

// The planner has each operand written straight into its place, or copies it there. No back end sees it.
struct Concat : StridedOp {
  static constexpr std::string_view kName = "concat";
  int64_t axis = 0;

  auto fields() const { return std::tie(axis); }
  TensorType infer(OperandTypes operands) const;
};

// Adds zeros on each axis. Passes fold it into a convolution or make it a Concat, so no back end sees it.
struct Pad : StridedOp {
  static constexpr std::string_view kName = "pad";
  Shape before, after;

  auto fields() const { return std::tie(before, after); }
  TensorType infer(OperandTypes operands) const;
};

// table [entries, width], int64 indices [count] -> [count, width]
// An index outside [0, entries) reads nothing and raises IndexError, at the latest in Backend::synchronize.
struct Gather : RowOp {
  static constexpr std::string_view kName = "gather";
  enum Operand : size_t { kTable, kIndices };

  static auto fields() { return std::tie(); }
  static TensorType infer(OperandTypes operands);
};

}  // namespace headrace

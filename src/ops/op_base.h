// What every op is made of.
//
// An op is a plain struct of attributes, with
//   kName           its name in printed graphs and errors;
//   fields()        its attributes as a tuple, for printing and for comparing graphs;
//   infer(operands) its shape rule, which throws ShapeError on operands it does not accept;
//   needs_rows(i)   whether operand i must satisfy Layout::has_rows(); the planner copies it if it does not;
//   may_overwrite(i) whether the result may lie exactly on operand i.
// An op has one result. Operands have fixed positions, and an optional one that is left out is null.
#pragma once

#include <span>
#include <string_view>
#include <tuple>

#include "core/layout.h"

namespace headrace {

using OperandTypes = std::span<const TensorType* const>;

// The base of ops that take operands, and write their result, with any strides.
struct StridedOp {
  static constexpr bool kWritesRows = false;
  static bool needs_rows(size_t /*operand*/) { return false; }
  static bool may_overwrite(size_t /*operand*/) { return false; }
};

// The base of ops whose operands and result all have rows. The other axes may still have any strides, which is how a
// kernel reads or writes a part of a concatenation.
struct RowOp {
  static constexpr bool kWritesRows = true;
  static bool needs_rows(size_t /*operand*/) { return true; }
  static bool may_overwrite(size_t /*operand*/) { return false; }
};

enum class Activation : uint8_t { kNone, kRelu, kSilu, kGelu, kGeluTanh };

}  // namespace headrace

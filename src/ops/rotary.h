// The rotary position embedding of queries and keys, with the RMS norm that often comes before it.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// x [batch, tokens, heads, size], float32 own and other [batch or 1, tokens, size], weight [norm_heads * size]?
//   -> x's type
// With n = x, or the RMS norm of each `norm_heads` heads of x times the weight, element i of a head is
// n[i] * own[i] + n[i ^ 1] * other[i].
// Only the passes make it, for a back end whose Capabilities::has_kernel says that it has a kernel for it.
struct Rotary : RowOp {
  static constexpr std::string_view kName = "rotary";
  enum Operand : size_t { kX, kOwn, kOther, kWeight };
  int64_t norm_heads = 0;  // 0 for no norm, 1, or all the heads.
  float epsilon = 0;

  auto fields() const { return std::tie(norm_heads, epsilon); }
  TensorType infer(OperandTypes operands) const;
  static bool may_overwrite(size_t operand) { return operand == kX; }
};

}  // namespace headrace

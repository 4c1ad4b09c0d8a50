// Scaled dot-product attention.
#pragma once

#include "ops/op_base.h"

namespace headrace {

// query [batch, queries, heads, size], key and value [batch, keys, heads, size], mask [batch, heads, queries, keys]?
//   -> softmax(scale * query key^T + mask) value, [batch, queries, heads, size]
// The mask has any strides, and is either of the query's compute float dtype or bool (true attends). A query that may
// attend to no key gives zeros, as in PyTorch. No back end holds the whole score matrix.
struct Attention : RowOp {
  static constexpr std::string_view kName = "attention";
  static constexpr int64_t kMaxHeadSize = 512;
  enum Operand : size_t { kQuery, kKey, kValue, kMask };
  float scale = 1;
  bool causal = false;  // Query i attends only to keys 0 to i. Never set together with a mask.
  // Lets a back end round 16-bit operands and the softmax to scaled 8-bit floats, which loses accuracy.
  bool allow_fp8 = false;

  auto fields() const { return std::tie(scale, causal, allow_fp8); }
  TensorType infer(OperandTypes operands) const;
  static bool needs_rows(size_t operand) { return operand != kMask; }
};

}  // namespace headrace

// The longer form of MatMul, in which a low-rank correction is added to a weight or to a result in one pass.
#pragma once

#include "ops/products.h"

namespace headrace {

// a [1, 1, m, k], b [1, 1, k, n], addend [1, 1, m, n], all with any strides, and a float32 scale []?
//   -> addend + scale * a b
// Only the passes make it, for a back end whose Capabilities::has_kernel says that it has a kernel for it.
struct ProductSum {
  enum Operand : size_t { kA = MatMul::kA, kB = MatMul::kB, kAddend, kScale, kOperandCount };

  // Of a MatMul.
  static constexpr bool has_these(size_t operand_count) { return operand_count == kOperandCount; }
};

}  // namespace headrace

// The kernel of ops/product_sum.h.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace headrace::cuda {

// For 16-bit floats, and a depth so small that memory sets the pace. Of a plain MatMul, it says that a row-major b is
// read as it lies, and that an addend with no scale may follow.
bool has_kernel(const MatMul& op, OperandTypes operands);
std::unique_ptr<Kernel> prepare_product_sum(const KernelSpec& spec);

}  // namespace headrace::cuda

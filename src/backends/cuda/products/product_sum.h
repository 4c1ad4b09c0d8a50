// The kernel of ops/product_sum.h.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace headrace::cuda {

// For 16-bit floats, and a depth so small that memory sets the pace.
bool has_kernel(const MatMul& op, OperandTypes operands);
std::unique_ptr<Kernel> prepare_product_sum(const KernelSpec& spec);

}  // namespace headrace::cuda

// Rounds the operands of a product to fp8, each row in a unit of its own.
#pragma once

#include "backends/cuda/device.h"
#include "backends/cuda/products/product.h"

namespace headrace::cuda {

constexpr int64_t kLongestRoundedRow = 16384;

// The product's x and weights are 16-bit matrices of aligned vectors. Row r of x goes to row r of `to` and of `units`,
// and each part's weight likewise from row Part::first_unit on. The rows of `to` are dense.
void launch_round_rows(const Product& product, void* to, void* units, cudaStream_t stream);

}  // namespace headrace::cuda

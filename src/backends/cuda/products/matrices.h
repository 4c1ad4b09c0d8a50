// The mma.sync kernel of products that have no windows.
#pragma once

#include "backends/cuda/device.h"
#include "backends/cuda/products/product.h"

namespace headrace::cuda {

// For a product that is tiled for launch_multiply_sm80: it is of 16-bit matrices, and its depth is not split.
bool suits_matrices(const Product& product);
void launch_multiply_matrices(const Product& product, int sm_count, cudaStream_t stream);
// From sm_89 on.
void launch_multiply_fp8_matrices(const Product& product, int sm_count, cudaStream_t stream);

}  // namespace headrace::cuda

// The mma.sync kernel of large 3x3 convolutions.
#pragma once

#include <optional>

#include "backends/cuda/device.h"
#include "backends/cuda/products/product.h"

namespace headrace::cuda {

// In the units of Schedule::estimate_ns. Empty unless the product is a 16-bit 3x3 convolution with a stride of 1, no
// activation and a multiple of 32 channels.
std::optional<double> patches_ns(const Product& product, int sm_count);

// Needs x and the weight as launch_multiply_sm80 does.
void launch_multiply_patches(const Product& product, cudaStream_t stream);

}  // namespace headrace::cuda

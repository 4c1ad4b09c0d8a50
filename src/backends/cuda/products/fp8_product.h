// Linears whose operands are rounded to fp8 on each launch, which doubles the tensor cores' rate.
#pragma once

#include <memory>

#include "backends/cuda/device.h"
#include "backends/cuda/products/product_spec.h"

namespace headrace::cuda {

// Null unless the product allows fp8, the GPU has it, and all is 16-bit matrices of aligned vectors.
std::unique_ptr<Kernel> try_fp8_product(const ProductSpec& spec, const DeviceInfo& device);

}  // namespace headrace::cuda

// The convolution kernels that read the weight as it lies. Every other convolution is a ProductKernel.
#pragma once

#include <memory>

#include "backends/cuda/device.h"
#include "backends/cuda/products/product_spec.h"

namespace headrace::cuda {

std::unique_ptr<Kernel> make_grouped_conv(ProductSpec spec, int64_t groups);

// Null unless this is a plain 16-bit 3x3 convolution that the kernel is estimated to run in under `rival_ns`.
std::unique_ptr<Kernel> try_halo_conv(const ProductSpec& spec, const DeviceInfo& device, double rival_ns);

}  // namespace headrace::cuda

// Float32 attention with wide heads, as products of float16 halves.
#pragma once

#include <memory>

#include "backends/cuda/device.h"

namespace headrace::cuda {

// Null unless the problem is a large and plain one on Hopper, with a wide head.
std::unique_ptr<Kernel> try_halved_attention(const Attention& op, const KernelSpec& spec, const DeviceInfo& device);

}  // namespace headrace::cuda

// The kernels of AttentionGradient.
#pragma once

#include <memory>

#include "backends/cuda/device.h"

namespace headrace::cuda {

// True in 16 bits, for heads of up to 160.
bool has_kernel(const AttentionGradient& op, OperandTypes operands);

std::unique_ptr<Kernel> prepare(const AttentionGradient& op, const KernelSpec& spec, const DeviceInfo& device);

}  // namespace headrace::cuda

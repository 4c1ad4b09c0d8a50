// Attention whose two products are in fp8.
#pragma once

#include <memory>

#include "backends/cuda/device.h"

namespace headrace::cuda {

// Null unless the op allows fp8, `attention_wgmma` could run it, and that would pad its heads to 128.
std::unique_ptr<Kernel> try_fp8_attention(const Attention& op, const KernelSpec& spec, const DeviceInfo& device);

}  // namespace headrace::cuda

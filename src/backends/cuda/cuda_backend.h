// The back end for NVIDIA GPUs, from sm_80 on.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace headrace {

// Throws DeviceError, with the remedy, if there is no usable driver, no such GPU, or the GPU is too old.
std::unique_ptr<Backend> make_cuda_backend(int index);

}  // namespace headrace

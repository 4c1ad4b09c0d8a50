// Device memory that grows and shrinks.
#pragma once

#include "backends/cuda/handles.h"

namespace headrace::cuda {

// Pages mapped at a fixed base, so that recordings outlast a resize; one cudaMalloc where the driver cannot map pages.
std::unique_ptr<Arena> make_device_arena(const Context& context, int device_index);

}  // namespace headrace::cuda

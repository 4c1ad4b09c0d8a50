// Uploads that never make the host wait.
#pragma once

#include <span>

#include "backends/cuda/device.h"

namespace headrace::cuda {

constexpr size_t kLargestSmallUploadBytes = 16 << 10;

// The bytes travel as a kernel's arguments. A copy from pageable memory is allowed to wait for the stream first.
void upload_small(cudaStream_t stream, std::span<const std::byte> from, void* to);

}  // namespace headrace::cuda

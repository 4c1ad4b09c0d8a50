// The untyped half of launch.cuh, which kernels use.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace headrace::cuda {

struct LaunchShape {
  dim3 grid, cluster, block;
  size_t shared_bytes = 0;
};

void launch_untyped(const void* kernel, const LaunchShape& shape, cudaStream_t stream, void** arguments);

}  // namespace headrace::cuda

// How every kernel is launched.
//
// From sm_90 on, a kernel may start while the one before it still runs, which hides the gap between them. So every
// thread of every kernel calls wait_for_previous_kernel() before it touches global memory or returns. The compiler may
// move a read-only load (__ldg, or through a const __restrict__ pointer) above that wait, so kernels use neither.
#pragma once

#include <type_traits>

#include "backends/cuda/device.h"
#include "backends/cuda/launch.h"

namespace headrace::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffffU;

// Returns when all earlier kernels have finished and their writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel's blocks may be scheduled once every block of this one has called this or finished.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The opening of a kernel that has nothing to set up while it waits.
__device__ __forceinline__ void begin_kernel() {
  allow_next_kernel();
  wait_for_previous_kernel();
}

// `grid` counts blocks, and is a multiple of `cluster`. Clusters of more than one block need sm_90.
template <class... Parameters>
void launch_clusters(void (*kernel)(Parameters...), dim3 grid, dim3 cluster, dim3 block, size_t shared_bytes,
                     cudaStream_t stream, const std::type_identity_t<Parameters>&... arguments) {
  const void* addresses[] = {&arguments...};
  launch_untyped(reinterpret_cast<const void*>(kernel), {grid, cluster, block, shared_bytes}, stream,
                 const_cast<void**>(addresses));
}

template <class... Parameters>
void launch_kernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
                   const std::type_identity_t<Parameters>&... arguments) {
  launch_clusters(kernel, grid, dim3(1), block, shared_bytes, stream, arguments...);
}

}  // namespace headrace::cuda

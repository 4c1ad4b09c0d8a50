// What kernels may know about their GPU, and the ways in to the CUDA runtime and driver.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "runtime/backend.h"

namespace headrace::cuda {

struct DeviceInfo {
  int index = 0;
  int compute_capability = 0;  // 80 for sm_80.
  int sm_count = 0;
  int64_t max_shared_bytes = 0;  // For one block, after opting in.
  bool hopper = false;           // The sm_90a kernels may run.

  // Without wgmma, only the GeForce families multiply fp8 faster than 16 bits: sm_89 and sm_12x.
  bool has_fp8() const { return hopper || compute_capability == 89 || compute_capability / 10 == 12; }
};

// Throws DeviceError, with the remedy, if there is no usable driver, no such GPU, or the GPU is too old.
DeviceInfo query_device(int index);

// HEADRACE_FORCE_SM80=1 keeps a newer GPU to the paths that an sm_80 takes, so that one card can test both.
bool forces_sm80();

// Unless `status` is success, clears the runtime's last error and throws DeviceError or OutOfMemoryError.
// `what` completes "CUDA failed while ...".
void check(cudaError_t status, const char* what);

inline cudaStream_t stream_of(Queue queue) {
  return reinterpret_cast<cudaStream_t>(queue.handle);  // NOLINT(performance-no-int-to-ptr)
}

// A function of the driver, as CUDA 12.0 declares it. libcuda is never linked. Throws DeviceError if it is missing.
void* driver_function(const char* name);

}  // namespace headrace::cuda

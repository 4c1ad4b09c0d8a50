#include "backends/cuda/device.h"

#include <fmt/core.h>

#include <cstdlib>
#include <string>
#include <string_view>

#include "core/error.h"

namespace headrace::cuda {
namespace {

constexpr int kOldestComputeCapability = 80;
constexpr int kHopperComputeCapability = 90;
constexpr int kDriverInterfaceVersion = 12000;

std::string version_text(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

void require_driver() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "asking for the driver's version");
  if (version == 0) {
    throw DeviceError(R"(No NVIDIA driver was found (libcuda.so.1). Install the driver, or use device="cpu".)");
  }
  // A runtime works with every driver of its major version or later.
  const int needed = CUDART_VERSION / 1000 * 1000;
  if (version < needed) {
    throw DeviceError(fmt::format(
        "The NVIDIA driver supports CUDA {0}, but this build of Headrace needs {1}. Update the driver, or build "
        "Headrace again with the nvcc of CUDA {0}.",
        version_text(version), version_text(needed)));
  }
}

void require_gpu(int index) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) {
    cudaGetLastError();
    throw DeviceError(
        fmt::format(R"(No NVIDIA GPU can be used: {}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device="cpu".)",
                    cudaGetErrorString(status)));
  }
  if (index < 0 || index >= count) {
    throw DeviceError(fmt::format(
        R"(There is no GPU "cuda:{}": this process sees {}. Choose a lower number, or check CUDA_VISIBLE_DEVICES.)",
        index, count));
  }
}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "reading the GPU's attributes");
  return value;
}

}  // namespace

DeviceInfo query_device(int index) {
  require_driver();
  require_gpu(index);
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, index);
  const int capability = 10 * major + attribute(cudaDevAttrComputeCapabilityMinor, index);
  if (capability < kOldestComputeCapability) {
    throw DeviceError(fmt::format(
        R"(GPU "cuda:{}" is sm_{}, but Headrace needs sm_{} or later (A100, RTX 30). Use a newer GPU or device="cpu".)",
        index, capability, kOldestComputeCapability));
  }
  return {.index = index,
          .compute_capability = capability,
          .sm_count = attribute(cudaDevAttrMultiProcessorCount, index),
          .max_shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index),
          .hopper = capability == kHopperComputeCapability && !forces_sm80()};
}

bool forces_sm80() {
  const char* value = std::getenv("HEADRACE_FORCE_SM80");
  return value != nullptr && std::string_view(value) == "1";
}

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const std::string cause = fmt::format("CUDA failed while {}: {}.", what, cudaGetErrorString(status));
  switch (status) {
    case cudaErrorMemoryAllocation:
      throw OutOfMemoryError(cause + " Free some GPU memory, or use a smaller size or batch.");
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      throw DeviceError(cause + " Update the driver, or build Headrace again with this GPU in CUDAARCHS.");
    default: throw DeviceError(cause);
  }
}

void* driver_function(const char* name) {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found = cudaDriverEntryPointSymbolNotFound;
#if CUDART_VERSION >= 12050
  const auto status =
      cudaGetDriverEntryPointByVersion(name, &function, kDriverInterfaceVersion, cudaEnableDefault, &found);
#else
  const auto status = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &found);
#endif
  check(status, "looking for a function of the driver");
  if (found != cudaDriverEntryPointSuccess) {
    throw DeviceError(fmt::format("The NVIDIA driver has no {}. Update it to one that supports CUDA {} or later.", name,
                                  version_text(kDriverInterfaceVersion)));
  }
  return function;
}

}  // namespace headrace::cuda

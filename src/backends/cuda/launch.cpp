#include "backends/cuda/launch.h"

#include <array>
#include <map>
#include <mutex>

#include "backends/cuda/device.h"

namespace headrace::cuda {
namespace {

constexpr int kFirstPtxWithDependentLaunch = 90;

struct KernelState {
  size_t shared_limit_bytes = 0;
  bool may_start_early = false;
};

KernelState inspect(const void* kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  // What counts is the code that was loaded, not the GPU: code built for sm_80 never waits for the previous kernel.
  return {static_cast<size_t>(attributes.maxDynamicSharedSizeBytes),
          attributes.ptxVersion >= kFirstPtxWithDependentLaunch && !forces_sm80()};
}

// Lets `kernel` have `shared_bytes` on the current device.
KernelState make_ready(const void* kernel, size_t shared_bytes) {
  static std::mutex mutex;
  // Never destroyed, since another thread may still launch during exit.
  static auto& states = *new std::map<std::pair<int, const void*>, KernelState>;
  int device = 0;
  check(cudaGetDevice(&device), "finding the current GPU");
  const std::scoped_lock lock(mutex);
  auto found = states.find({device, kernel});
  if (found == states.end()) found = states.insert({{device, kernel}, inspect(kernel)}).first;
  KernelState& state = found->second;
  if (shared_bytes > state.shared_limit_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
          "raising a kernel's limit of shared memory");
    state.shared_limit_bytes = shared_bytes;
  }
  return state;
}

}  // namespace

void launch_untyped(const void* kernel, const LaunchShape& shape, cudaStream_t stream, void** arguments) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{shape.grid, shape.block, shape.shared_bytes, stream, attributes.data(), 0};
  if (make_ready(kernel, shape.shared_bytes).may_start_early) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster.x * shape.cluster.y * shape.cluster.z > 1) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {shape.cluster.x, shape.cluster.y, shape.cluster.z};
  }
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel");
}

}  // namespace headrace::cuda

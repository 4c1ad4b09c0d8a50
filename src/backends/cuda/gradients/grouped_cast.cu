// Casts many float32 vectors in one launch. They are biases and small factors, so the time is the latency of one read.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/gradients/gradients.h"
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

constexpr int kLanes = 4;
static_assert(GroupedCast::kLengthMultiple % kLanes == 0);

struct Parts {
  const float* addresses[GroupedCast::kMaxParts];
  int64_t starts[GroupedCast::kMaxParts];  // In the result. Those past the last part are its length.
  int64_t length;
  bool aligned;
};

template <class T>
__global__ void __launch_bounds__(kItemThreads) grouped_cast(const __grid_constant__ Parts parts, T* result) {
  const int64_t element = thread_number() * kLanes;
  int part = 0;
#pragma unroll
  for (int step = GroupedCast::kMaxParts / 2; step > 0; step /= 2) {
    if (parts.starts[part + step] <= element) part += step;
  }
  const float* from = parts.addresses[part] + (element - parts.starts[part]);
  begin_kernel();
  if (element >= parts.length) return;
  if (parts.aligned) return Vector<T, kLanes>::pack(Vector<float, kLanes>::load(from).words).store(result + element);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) result[element + i] = from_float<T>(from[i]);
}

}  // namespace

std::unique_ptr<Kernel> prepare(const GroupedCast& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  Parts parts{.aligned = spec.result.alignment_bytes == kVectorBytes};
  for (size_t i = 0; i < GroupedCast::kMaxParts; ++i) {
    parts.starts[i] = parts.length;
    if (i >= spec.operands.size()) continue;
    parts.length += spec.operands[i]->shape[0];
    parts.aligned &= spec.operands[i]->alignment_bytes == kVectorBytes;
  }
  return dispatch_float(op.dtype, [&]<class T>(T) {
    return make_kernel("grouped_cast", [=](const Launch& launch) {
      Parts bound = parts;
      for (size_t i = 0; i < launch.operands.size(); ++i)
        bound.addresses[i] = static_cast<const float*>(launch.operands[i]);
      launch_kernel(grouped_cast<T>, blocks_for(parts.length / kLanes), kItemThreads, 0, stream_of(launch.queue), bound,
                    static_cast<T*>(launch.result));
    });
  });
}

}  // namespace headrace::cuda

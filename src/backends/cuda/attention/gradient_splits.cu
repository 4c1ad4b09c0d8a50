// Adds up the key pass's float32 partial sums and rounds them. Memory-bound, and small enough to stay in L2.
#include "backends/cuda/attention/gradient_problem.h"
#include "backends/cuda/elements.cuh"
#include "backends/cuda/launch.cuh"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLanes = sizeof(float4) / sizeof(float);

// dvalue's tokens follow dkey's, so the two are one tensor here.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_attention_splits(const __grid_constant__ AttentionGradientProblem problem, uint32_t row_vectors,
                         uint32_t vectors) {
  begin_kernel();
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= vectors) return;
  float sums[kLanes] = {};
#pragma unroll 4
  for (int split = 0; split < problem.splits; ++split) {
    const float4 part = reinterpret_cast<const float4*>(problem.partial_sums)[int64_t{split} * vectors + index];
    sums[0] += part.x;
    sums[1] += part.y;
    sums[2] += part.z;
    sums[3] += part.w;
  }
  const auto heads = static_cast<uint32_t>(problem.heads);
  const uint32_t row = index / row_vectors;
  const int column = static_cast<int>(index % row_vectors) * kLanes;
  T* const to = static_cast<T*>(problem.dkey.data) + row / heads * problem.dkey.token_stride +
                row % heads * problem.dkey.head_stride + column;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (column + i < problem.head_size) to[i] = static_cast<T>(sums[i]);
  }
}

}  // namespace

void sum_splits(const AttentionGradientProblem& problem, DType dtype, int padded_head_size, cudaStream_t stream) {
  // Only problems that cannot fill the GPU are split, so the count is small.
  const int row_vectors = padded_head_size / kLanes;
  const int64_t vectors = 2 * problem.batch * problem.keys * problem.heads * row_vectors;
  launch_kernel(dtype == DType::kFloat16 ? sum_attention_splits<__half> : sum_attention_splits<__nv_bfloat16>,
                dim3(ceil_div(vectors, kThreads)), dim3(kThreads), 0, stream, problem, row_vectors, vectors);
}

}  // namespace headrace::cuda

// What the Hopper attention kernels of every precision share: the roles in a block, and each computing warpgroup's
// queries and results.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/attention/wgmma_pipeline.cuh"

namespace headrace::cuda {

// The steps of 16 elements in a panel's row.
constexpr int kPanelSteps = kPanelSize / 16;

// Comes before a product that ignores its old sums. Saying so frees their registers until here.
template <int kCount>
__device__ __forceinline__ void forget_registers(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "=f"(sums[i]));
}

template <class Tiling>
class WarpgroupSeat {
 protected:
  // Named barriers.
  static constexpr int kFirstOwnBarrier = 1;
  static constexpr int kFirstFreeBarrier = 5;

  __device__ __forceinline__ WarpgroupSeat(const WgmmaAttentionArguments& arguments, std::byte* shared, int index)
      : arguments_(arguments), rings_(shared_address(shared)), index_(index) {}

  __device__ __forceinline__ int slice() const { return index_ % Tiling::kSlices; }
  __device__ __forceinline__ uint32_t own_queries() const {
    return rings_.queries.tile() + index_ * Tiling::kSlicePanels * Tiling::kQueryPanelBytes;
  }

  // This lane's row address for 16 columns of the warp's rows in the query tile.
  __device__ __forceinline__ uint32_t matrix_address(int step) const {
    const uint32_t row = threadIdx.x % kWarpgroupThreads / kWarpSize * kWarpQueries + threadIdx.x % 16;
    const uint32_t column_bytes = step % kPanelSteps * 32 + threadIdx.x % kWarpSize / 16 * kVectorBytes;
    return own_queries() + step / kPanelSteps * Tiling::kQueryPanelBytes +
           swizzled<kPanelRowBytes>(row * kPanelRowBytes + column_bytes);
  }

  // What a warpgroup with no queries in a job does with each tile.
  template <class Ring>
  __device__ __forceinline__ static void pass_over(Ring& ring) {
    ring.wait_until_filled();
    __syncwarp();
    ring.release();
  }

  // Each warp's results leave through the place of its queries.
  __device__ __forceinline__ void store_results(const QueryBlock& job, const float (&results)[Tiling::kSliceSize / 2]) {
    sync_named_barrier(kFirstOwnBarrier + index_, kWarpgroupThreads);
#pragma unroll
    for (int step = 0; step < ceil_div(Tiling::kSliceSize, 16); ++step) {
      uint32_t packed[4];
      pack_columns<typename Tiling::T>(packed, results, step);
      store_matrices(matrix_address(step), packed);
    }
    fence_shared_for_async();
    const int warp_row = warp_index() % 4 * kWarpQueries;
    __syncwarp();
    if (elect_one_lane()) {
#pragma unroll
      for (int panel = 0; panel < Tiling::kSlicePanels; ++panel) {
        store_box(arguments_.result, own_queries() + panel * Tiling::kQueryPanelBytes + warp_row * kPanelRowBytes,
                  {(slice() * Tiling::kSlicePanels + panel) * kPanelSize,
                   job.first_query + index_ / Tiling::kSlices * kWarpgroupQueries + warp_row, job.head, job.batch});
      }
      commit_stores();
      wait_for_store_reads<0>();
    }
    __syncwarp();
    rings_.queries.release();
  }

  const WgmmaAttentionArguments& arguments_;
  AttentionRings<Tiling> rings_;
  int index_;
};

template <class Tiling, class Warpgroup>
__global__ void __launch_bounds__(Tiling::kThreads, 1)
    attend_with_wgmma(const __grid_constant__ WgmmaAttentionArguments arguments) {
  extern __shared__ __align__(kTileAlignmentBytes) std::byte wgmma_attention_shared[];
  const AttentionRings<Tiling> rings(shared_address(wgmma_attention_shared));
  if (threadIdx.x == 0) {
    for (const CUtensorMap* map : {&arguments.query, &arguments.key, &arguments.value, &arguments.result}) {
      prefetch_tensor_map(*map);
    }
    rings.init();
  }
  __syncthreads();
  begin_kernel();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    if constexpr (Tiling::kConsumers > 1) shrink_registers_to<Tiling::kLoaderRegisters>();
    if (threadIdx.x < kWarpSize && elect_one_lane()) load_attention_tiles(arguments, rings);
  } else {
    if constexpr (Tiling::kConsumers > 1) grow_registers_to<Tiling::kConsumerRegisters>();
    Warpgroup consumer(arguments, wgmma_attention_shared, warpgroup - 1);
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < arguments.jobs.count; job += gridDim.x) consumer.run(job);
  }
}

// `arguments` comes with the keys and the values.
template <class Tiling, class Warpgroup>
void launch_warpgroups(const AttentionProblem& problem, WgmmaAttentionArguments arguments, const DeviceInfo& device,
                       cudaStream_t stream) {
  using T = typename Tiling::T;
  arguments.query = head_map<T>(problem, problem.query, problem.queries, kWarpgroupQueries);
  arguments.result = head_map<T>(problem, problem.result, problem.queries, kWarpQueries);
  arguments.jobs = balanced_jobs(problem.batch * problem.heads, problem.queries, Tiling::kRowGroups, device.sm_count);
  arguments.heads = static_cast<int>(problem.heads);
  arguments.keys = static_cast<int>(problem.keys);
  arguments.log2_scale = problem.log2_scale;
  launch_kernel(attend_with_wgmma<Tiling, Warpgroup>, dim3(std::min(arguments.jobs.count, device.sm_count)),
                dim3(Tiling::kThreads), Tiling::kSharedBytes, stream, arguments);
}

}  // namespace headrace::cuda

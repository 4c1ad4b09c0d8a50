// Both passes of attention's gradient on Hopper: one warp loads tiles with TMA while warpgroups multiply them.
//
// Operands are 16-bit with vector rows and any other strides; the tensor maps pad heads and ragged tiles with zeros.
// Sums are float32, and P and dS are rounded once. A score costs one exponential in each pass, and 6 * head size FLOPs
// in the query pass and 8 * head size in the key pass, so from heads of 40 on both are bound by the tensor cores.
#pragma once

#include "backends/cuda/attention/gradient_wgmma_pipeline.cuh"

namespace headrace::cuda {

// One computing warpgroup.
template <class Tiling>
class GradientWarpgroup {
  using T = typename Tiling::T;
  static constexpr bool kOwnsKeys = Tiling::kOwnsKeys;
  static constexpr int kResults = kOwnsKeys ? 2 : 1;  // dquery, or dkey and dvalue.
  static constexpr int kDepthSteps = ceil_div(Tiling::kHeadSize, 16);
  static constexpr int kTileSteps = Tiling::kTileRows / 16;
  static constexpr int kPanelSteps = kPanelSize / 16;
  // Named barriers.
  static constexpr int kFirstOwnBarrier = 1;
  static constexpr int kFirstTurnBarrier = 5;

 public:
  __device__ __forceinline__ GradientWarpgroup(const WgmmaGradientArguments& arguments, uint32_t shared, int index)
      : arguments_(arguments), rings_(shared), index_(index) {
    if (index_ == Tiling::kConsumers - 1) end_turn();
  }

  __device__ __forceinline__ void run(uint32_t job_index) {
    const AttentionGradientProblem& problem = arguments_.problem;
    const GradientJob job = arguments_.job(job_index);
    if constexpr (!kOwnsKeys) rows_.template begin<Tiling::kHeadSize, true>(problem, job.at, first_row(job));
    rings_.own.wait_until_filled();
#pragma unroll
    for (int i = 0; i < kResults * Tiling::kHeadSize / 2; ++i) sums_[i % kResults][i / kResults] = 0;
    if constexpr (Tiling::kOverlapsTiles) {
      visit_overlapped(arguments_.tile_count(job));
    } else {
      visit_tile_by_tile(arguments_.tile_count(job));
    }
    // Working the job out again frees its registers during the visit.
    asm volatile("" : "+r"(job_index));
    finish(arguments_.job(job_index));
  }

 private:
  __device__ __forceinline__ void visit_overlapped(int tiles) {
    start_products(rings_.visited);
    differentiate<0>(rings_.visited.tile(), /*first=*/true);
    round_factors();
#pragma unroll 1
    for (int tile = 1; tile < tiles; ++tile) {
      auto next = rings_.visited;
      next.advance();
      wait_for_turn();
      start_products(next);
      start_sums();
      end_turn();
      const float2 corrections = differentiate<1>(next.tile(), /*first=*/false);
      finish_sums();
      correct_sums(corrections);
      round_factors();
    }
    start_sums();
    finish_sums();
  }

  __device__ __forceinline__ void visit_tile_by_tile(int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      wait_for_turn();
      start_products(rings_.visited);
      end_turn();
      correct_sums(differentiate<0>(rings_.visited.tile(), tile == 0));
      round_factors();
      start_sums();
      finish_sums();
    }
  }

  __device__ __forceinline__ int first_row(const GradientJob& job) const {
    return job.block * Tiling::kBlockRows + index_ * kWarpgroupQueries + warp_index() % 4 * kWarpQueries;
  }

  __device__ __forceinline__ uint32_t own_tensor(int tensor) const {
    return rings_.own.tile() + (2 * index_ + tensor) * Tiling::kOwnTensorBytes;
  }

  // This lane's row address for 16 columns of the warp's own rows.
  __device__ __forceinline__ uint32_t matrix_address(int tensor, int step) const {
    const uint32_t row = threadIdx.x % kWarpgroupThreads / kWarpSize * kWarpQueries + threadIdx.x % 16;
    const uint32_t column_bytes = step % kPanelSteps * 32 + threadIdx.x % kWarpSize / 16 * kVectorBytes;
    return own_tensor(tensor) + step / kPanelSteps * Tiling::kOwnPanelBytes +
           swizzled<kPanelRowBytes>(row * kPanelRowBytes + column_bytes);
  }

  __device__ __forceinline__ void wait_for_turn() const {
    if constexpr (Tiling::kTakesTurns) sync_named_barrier(kFirstTurnBarrier + index_, 2 * kWarpgroupThreads);
  }
  __device__ __forceinline__ void end_turn() const {
    if constexpr (Tiling::kTakesTurns) {
      arrive_at_named_barrier(kFirstTurnBarrier + (index_ + 1) % Tiling::kConsumers, 2 * kWarpgroupThreads);
    }
  }

  // Starts the scores and then dP, as two groups. The own rows stay in shared memory: CUDA 13.0's ptxas can reuse the
  // registers of a wgmma operand that has to last through the loop, and then the results are wrong.
  __device__ __forceinline__ void start_products(const typename GradientRings<Tiling>::VisitedRing& ring) {
    const MatrixDescriptor own = describe_matrix<kPanelRowBytes>(own_tensor(0));
    const MatrixDescriptor visited = describe_matrix<kPanelRowBytes>(ring.tile());
    ring.wait_until_filled();
    // The first step ignores the old values; saying so frees their registers until here.
#pragma unroll
    for (int i = 0; i < Tiling::kTileRows; ++i) asm volatile("" : "=f"(products_[i % 2][i / 2]));
    begin_wgmma();
#pragma unroll
    for (int tensor = 0; tensor < 2; ++tensor) {
#pragma unroll
      for (int step = 0; step < kDepthSteps; ++step) {
        const int panel = tensor * Tiling::kPanels + step / kPanelSteps;
        const int column_bytes = step % kPanelSteps * 32;
        const MatrixDescriptor b = visited + (panel * Tiling::kTilePanelBytes + column_bytes);
        wgmma<T>(products_[tensor], own + (panel * Tiling::kOwnPanelBytes + column_bytes), b, step > 0);
      }
      commit_wgmma();
    }
  }

  // Turns the products into P and dS as each arrives. Returns the query pass's corrections to its sums.
  template <int kLaterGroups>
  __device__ __forceinline__ float2 differentiate(uint32_t tile, bool first) {
    auto& [weights, dweights] = products_;
    const uint32_t statistics = tile + 2 * Tiling::kTileTensorBytes;
    float2 corrections{1, 1};
    wait_for_wgmma<kLaterGroups + 1>();
    pin_registers(weights);
    if constexpr (kOwnsKeys) {
      weigh_columns(weights, arguments_.problem.log2_scale, statistics + kLogTotal * Tiling::kStatisticBytes);
    } else {
      const int keys = static_cast<int>(arguments_.problem.keys) - (arguments_.tiles - 1) * Tiling::kTileRows;
      if (first && keys < Tiling::kTileRows) hide_columns(weights, keys, keys);
      corrections = rows_.weigh(weights, arguments_.problem.log2_scale);
    }
    pin_registers(weights);
    wait_for_wgmma<kLaterGroups>();
    pin_registers(dweights);
    if constexpr (kOwnsKeys) {
      differentiate_columns(dweights, weights, statistics + kOffset * Tiling::kStatisticBytes);
    } else {
      rows_.differentiate(dweights, weights);
    }
    if constexpr (kLaterGroups > 0) pin_registers(dweights);
    return corrections;
  }

  __device__ __forceinline__ void correct_sums(float2 corrections) {
    if constexpr (!kOwnsKeys) scale_rows(sums_[0], corrections);
  }

  // The first result is dS times the first visited tensor, and the second is P times the second.
  __device__ __forceinline__ void round_factors() {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
#pragma unroll
      for (int result = 0; result < kResults; ++result) {
        pack_columns<T>(factors_[result][step], products_[1 - result], step);
        pin_registers(factors_[result][step]);
      }
    }
  }

  __device__ __forceinline__ void start_sums() {
    const MatrixDescriptor visited = describe_matrix<kPanelRowBytes>(rings_.visited.tile(), Tiling::kTilePanelBytes);
    pin_sums();
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
#pragma unroll
      for (int result = 0; result < kResults; ++result) {
        wgmma<T, Major::kOuter>(sums_[result], factors_[result][step],
                                visited + (result * Tiling::kTileTensorBytes + step * 16 * kPanelRowBytes));
      }
    }
    commit_wgmma();
  }

  __device__ __forceinline__ void finish_sums() {
    wait_for_wgmma<0>();
    pin_sums();
    rings_.visited.release();
  }

  __device__ __forceinline__ void pin_sums() {
#pragma unroll
    for (int result = 0; result < kResults; ++result) pin_registers(sums_[result]);
  }

  __device__ __forceinline__ void finish(const GradientJob& job) {
    const AttentionGradientProblem& problem = arguments_.problem;
    const int row = first_row(job);
    scale_rows(sums_[0],
               kOwnsKeys ? float2{problem.scale, problem.scale} : rows_.finish(problem, job.at, row, /*masked=*/false));
    if (kOwnsKeys && arguments_.splits > 1) {
#pragma unroll
      for (int result = 0; result < kResults; ++result) {
        write_partial_sums(problem, job.at, job.split, result, row, sums_[result]);
      }
    } else {
      store_sums(job.at, row);
    }
    __syncwarp();
    rings_.own.release();
  }

  // Each warp's results leave through the place of its own rows.
  __device__ __forceinline__ void store_sums(HeadIndex at, int row) {
    sync_named_barrier(kFirstOwnBarrier + index_, kWarpgroupThreads);
#pragma unroll
    for (int i = 0; i < kResults * kDepthSteps; ++i) {
      uint32_t packed[4];
      pack_columns<T>(packed, sums_[i / kDepthSteps], i % kDepthSteps);
      store_matrices(matrix_address(i / kDepthSteps, i % kDepthSteps), packed);
    }
    fence_shared_for_async();
    const uint32_t corner = own_tensor(0) + warp_index() % 4 * kWarpQueries * kPanelRowBytes;
    __syncwarp();
    if (elect_one_lane()) {
#pragma unroll
      for (int i = 0; i < kResults * Tiling::kPanels; ++i) {
        store_box(arguments_.results[i / Tiling::kPanels], corner + i * Tiling::kOwnPanelBytes,
                  {i % Tiling::kPanels * kPanelSize, row, at.head, at.batch});
      }
      commit_stores();
      wait_for_store_reads<0>();
    }
  }

  const WgmmaGradientArguments& arguments_;
  GradientRings<Tiling> rings_;
  int index_;
  QueryRows<T> rows_;
  float products_[2][Tiling::kTileRows / 2];
  uint32_t factors_[kResults][kTileSteps][4];
  float sums_[kResults][Tiling::kHeadSize / 2];
};

template <class Tiling>
__global__ void __launch_bounds__(Tiling::kThreads, 1)
    differentiate_attention_with_wgmma(const __grid_constant__ WgmmaGradientArguments arguments) {
  extern __shared__ __align__(kTileAlignmentBytes) std::byte wgmma_gradient_shared[];
  const uint32_t shared = shared_address(wgmma_gradient_shared);
  const GradientRings<Tiling> rings(shared);
  if (threadIdx.x == 0) {
    for (int i = 0; i < 2; ++i) {
      prefetch_tensor_map(arguments.own[i]);
      prefetch_tensor_map(arguments.visited[i]);
      prefetch_tensor_map(arguments.results[i]);
    }
    prefetch_tensor_map(arguments.statistics);
    rings.init();
  }
  __syncthreads();
  begin_kernel();

  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    if constexpr (Tiling::kConsumers > 1) shrink_registers_to<Tiling::Registers::kLoaderRegisters>();
    if (threadIdx.x < kWarpSize && elect_one_lane()) load_gradient_tiles(arguments, rings);
  } else {
    if constexpr (Tiling::kConsumers > 1) grow_registers_to<Tiling::Registers::kConsumerRegisters>();
    GradientWarpgroup<Tiling> consumer(arguments, shared, warpgroup - 1);
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < arguments.jobs; job += gridDim.x) consumer.run(job);
  }
}

template <class Tiling>
void launch_wgmma_gradient(const AttentionGradientProblem& problem, const DeviceInfo& device, cudaStream_t stream) {
  constexpr bool kOwnsKeys = Tiling::kOwnsKeys;
  const int64_t own_tokens = kOwnsKeys ? problem.keys : problem.queries;
  const int64_t visited_tokens = kOwnsKeys ? problem.queries : problem.keys;
  const auto own = [&](const HeadTensor& tensor, int box_tokens) {
    return head_map<typename Tiling::T>(problem, tensor, own_tokens, box_tokens);
  };
  const auto visited = [&](const HeadTensor& tensor) {
    return head_map<typename Tiling::T>(problem, tensor, visited_tokens, Tiling::kTileRows);
  };
  const auto blocks = static_cast<int>(ceil_div(own_tokens, Tiling::kBlockRows));
  const auto tiles = static_cast<int>(ceil_div(visited_tokens, Tiling::kTileRows));
  const int splits = kOwnsKeys ? problem.splits : 1;
  const WgmmaGradientArguments arguments{
      .own = {own(kOwnsKeys ? problem.key : problem.query, kWarpgroupQueries),
              own(kOwnsKeys ? problem.value : problem.dy, kWarpgroupQueries)},
      .visited = {visited(kOwnsKeys ? problem.query : problem.key), visited(kOwnsKeys ? problem.dy : problem.value)},
      .results = {own(kOwnsKeys ? problem.dkey : problem.dquery, kWarpQueries),
                  own(kOwnsKeys ? problem.dvalue : problem.dquery, kWarpQueries)},
      .statistics = make_tensor_map(DType::kFloat32, problem.statistics,
                                    {{problem.padded_queries, 1, Tiling::kTileRows},
                                     {kQueryStatistics, problem.padded_queries, 2},
                                     {problem.batch * problem.heads, kQueryStatistics * problem.padded_queries}},
                                    0),
      .problem = problem,
      .blocks = blocks,
      .splits = splits,
      .split_tiles = kOwnsKeys ? static_cast<int>(problem.split_tiles) : tiles,
      .tiles = tiles,
      .jobs = static_cast<int>(problem.batch * problem.heads * splits * blocks),
  };
  launch_kernel(differentiate_attention_with_wgmma<Tiling>, dim3(std::min(arguments.jobs, device.sm_count)),
                dim3(Tiling::kThreads), Tiling::kSharedBytes, stream, arguments);
}

template <class T, GradientPass kPass, int kHead, int kRows, int kWarpgroups, bool kOverlap>
constexpr GradientVariant wgmma_gradient_variant() {
  using Tiling = WgmmaGradientTiling<T, kPass, kHead, kRows, kWarpgroups, kOverlap>;
  return {kHead, Tiling::kBlockRows, kRows, 1, launch_wgmma_gradient<Tiling>};
}

// Each tiling is the widest that its registers hold. Those with fewer warpgroups fill the GPU on small problems.
template <SixteenBitFloat T>
GradientVariants wgmma_gradient_variants() {
  using enum GradientPass;
  static constexpr GradientVariant kQueryPass[] = {
      wgmma_gradient_variant<T, kQueries, 40, 64, 4, false>(), wgmma_gradient_variant<T, kQueries, 40, 80, 2, true>(),
      wgmma_gradient_variant<T, kQueries, 64, 64, 3, true>(),  wgmma_gradient_variant<T, kQueries, 64, 128, 2, true>(),
      wgmma_gradient_variant<T, kQueries, 80, 80, 2, true>(),  wgmma_gradient_variant<T, kQueries, 80, 128, 1, true>(),
      wgmma_gradient_variant<T, kQueries, 128, 96, 2, true>(), wgmma_gradient_variant<T, kQueries, 160, 80, 2, false>(),
      wgmma_gradient_variant<T, kQueries, 160, 64, 1, true>(),
  };
  static constexpr GradientVariant kKeyPass[] = {
      wgmma_gradient_variant<T, kKeys, 40, 96, 2, true>(),  wgmma_gradient_variant<T, kKeys, 64, 64, 3, false>(),
      wgmma_gradient_variant<T, kKeys, 64, 96, 2, true>(),  wgmma_gradient_variant<T, kKeys, 80, 64, 2, true>(),
      wgmma_gradient_variant<T, kKeys, 80, 64, 1, true>(),  wgmma_gradient_variant<T, kKeys, 128, 48, 2, true>(),
      wgmma_gradient_variant<T, kKeys, 160, 32, 2, true>(), wgmma_gradient_variant<T, kKeys, 160, 32, 1, true>(),
  };
  return {kQueryPass, kKeyPass};
}

}  // namespace headrace::cuda

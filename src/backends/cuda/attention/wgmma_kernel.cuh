// Flash attention on Hopper: one warp loads tiles with TMA while warpgroups multiply them with wgmma.
//
// Fuses both products, the scale and the softmax. Operands are 16-bit with vector rows and any other strides; the
// tensor maps pad heads and ragged tiles with zeros. Sums and the softmax are float32, and the weights are rounded
// once, for the second product. In one clock an SM does 16 exponentials or 4096 FLOPs, and a score costs one
// exponential and 4 * head size FLOPs: heads under 64 are bound by the first, and larger ones by the second.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/softmax.cuh"
#include "backends/cuda/attention/wgmma_pipeline.cuh"

namespace headrace::cuda {

// One computing warpgroup.
template <class Tiling>
class AttentionWarpgroup {
  using T = typename Tiling::T;
  static constexpr int kDepthSteps = ceil_div(Tiling::kSliceSize, 16);
  static constexpr int kKeySteps = Tiling::kTileKeys / 16;
  static constexpr int kPanelSteps = kPanelSize / 16;
  // Named barriers.
  static constexpr int kFirstOwnBarrier = 1;
  static constexpr int kFirstTurnBarrier = 5;
  static constexpr int kExchangeBarrier = 9;

 public:
  __device__ __forceinline__ AttentionWarpgroup(const WgmmaAttentionArguments& arguments, std::byte* shared, int index)
      : arguments_(arguments), shared_(shared), rings_(shared_address(shared)), index_(index) {
    if (index_ == Tiling::kConsumers - 1) end_turn();
  }

  __device__ __forceinline__ void run(uint32_t job_index) {
    const int last_tile = (arguments_.keys - 1) / Tiling::kTileKeys;
    const int ragged_keys = arguments_.keys - last_tile * Tiling::kTileKeys;
    const AttentionJob job(arguments_, job_index, Tiling::kQueries);
    RunningSoftmax softmax;
    rings_.queries.wait_until_filled();
#pragma unroll
    for (int i = 0; i < Tiling::kSliceSize / 2; ++i) results_[i] = 0;
    if constexpr (Tiling::kOverlapsTiles) {
      attend_overlapped(softmax, last_tile, ragged_keys);
    } else {
      attend_tile_by_tile(softmax, last_tile, ragged_keys);
    }
    scale_rows(results_, softmax.normalizers());
    store_results(job);
  }

 private:
  // Each tile's softmax starts while the tensor cores weigh the values of the tile before.
  __device__ __forceinline__ void attend_overlapped(RunningSoftmax& softmax, int last_tile, int ragged_keys) {
    start_scores();
    finish_scores<0>();
    if (ragged_keys < Tiling::kTileKeys) hide_columns(scores_, ragged_keys, ragged_keys);
    softmax.absorb(scores_, arguments_.log2_scale);
    round_weights();
#pragma unroll 1
    for (int tile = last_tile; tile > 0; --tile) {
      wait_for_turn();
      start_scores();
      start_values();
      end_turn();
      finish_scores<1>();
      const float2 corrections = softmax.absorb(scores_, arguments_.log2_scale);
      pin_registers(scores_);
      finish_values();
      correct_results(corrections);
      round_weights();
    }
    start_values();
    finish_values();
  }

  __device__ __forceinline__ void attend_tile_by_tile(RunningSoftmax& softmax, int last_tile, int ragged_keys) {
#pragma unroll 1
    for (int tile = last_tile; tile >= 0; --tile) {
      wait_for_turn();
      start_scores();
      end_turn();
      finish_scores<0>();
      if (tile == last_tile && ragged_keys < Tiling::kTileKeys) hide_columns(scores_, ragged_keys, ragged_keys);
      correct_results(softmax.absorb(scores_, arguments_.log2_scale));
      round_weights();
      start_values();
      finish_values();
    }
  }

  __device__ __forceinline__ int slice() const { return index_ % Tiling::kSlices; }
  __device__ __forceinline__ uint32_t own_queries() const {
    return rings_.queries.tile() + index_ * Tiling::kSlicePanels * Tiling::kQueryPanelBytes;
  }
  __device__ __forceinline__ uint32_t slice_offset() const {
    return slice() * Tiling::kSlicePanels * Tiling::kKeyPanelBytes;
  }

  // This lane's row address for 16 columns of the warp's rows in the query tile.
  __device__ __forceinline__ uint32_t matrix_address(int step) const {
    const uint32_t row = threadIdx.x % kWarpgroupThreads / kWarpSize * kWarpQueries + threadIdx.x % 16;
    const uint32_t column_bytes = step % kPanelSteps * 32 + threadIdx.x % kWarpSize / 16 * kVectorBytes;
    return own_queries() + step / kPanelSteps * Tiling::kQueryPanelBytes +
           swizzled<kPanelRowBytes>(row * kPanelRowBytes + column_bytes);
  }

  // Warpgroups start their products in turn, so that one's softmax falls beside another's products.
  __device__ __forceinline__ void wait_for_turn() const {
    if constexpr (Tiling::kRowGroups > 1) sync_named_barrier(kFirstTurnBarrier + index_, 2 * kWarpgroupThreads);
  }
  __device__ __forceinline__ void end_turn() const {
    if constexpr (Tiling::kRowGroups > 1) {
      arrive_at_named_barrier(kFirstTurnBarrier + (index_ + 1) % Tiling::kConsumers, 2 * kWarpgroupThreads);
    }
  }

  __device__ __forceinline__ void start_scores() {
    const MatrixDescriptor queries = describe_matrix<kPanelRowBytes>(own_queries());
    const MatrixDescriptor keys = describe_matrix<kPanelRowBytes>(rings_.keys.tile() + slice_offset());
    rings_.keys.wait_until_filled();
    // The first product ignores the old scores; saying so frees their registers until here.
#pragma unroll
    for (int i = 0; i < Tiling::kTileKeys / 2; ++i) asm volatile("" : "=f"(scores_[i]));
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      const int panel = step / kPanelSteps;
      const int column_bytes = step % kPanelSteps * 32;
      const MatrixDescriptor b = keys + (panel * Tiling::kKeyPanelBytes + column_bytes);
      wgmma<T>(scores_, queries + (panel * Tiling::kQueryPanelBytes + column_bytes), b, step > 0);
    }
    commit_wgmma();
  }

  template <int kLaterProducts>
  __device__ __forceinline__ void finish_scores() {
    wait_for_wgmma<kLaterProducts>();
    pin_registers(scores_);
    rings_.keys.release();
    if constexpr (Tiling::kSlices > 1) {
      // Two places in turn, so that one barrier a tile is enough.
      exchange_offset_ = Tiling::kExchangeBytes - exchange_offset_;
      sum_over_slices<Tiling::kSlices, kWarpgroupThreads>(
          scores_, reinterpret_cast<float4*>(shared_ + Tiling::kExchangeOffset + exchange_offset_), slice(),
          threadIdx.x % kWarpgroupThreads,
          [] { sync_named_barrier(kExchangeBarrier, Tiling::kSlices * kWarpgroupThreads); });
    }
  }

  __device__ __forceinline__ void round_weights() {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      pack_columns<T>(weights_[step], scores_, step);
      pin_registers(weights_[step]);
    }
  }

  __device__ __forceinline__ void start_values() {
    const MatrixDescriptor values =
        describe_matrix<kPanelRowBytes>(rings_.values.tile() + slice_offset(), Tiling::kKeyPanelBytes);
    rings_.values.wait_until_filled();
    pin_registers(results_);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      wgmma<T, Major::kOuter>(results_, weights_[step], values + step * 16 * kPanelRowBytes);
    }
    commit_wgmma();
  }

  __device__ __forceinline__ void finish_values() {
    wait_for_wgmma<0>();
    pin_registers(results_);
    rings_.values.release();
  }

  __device__ __forceinline__ void correct_results(float2 corrections) {
    // Peaks soon stop rising. Asking pays where the results far outnumber the scores.
    if constexpr (Tiling::kSliceSize > 4 * Tiling::kTileKeys) {
      if (__all_sync(kWholeWarp, corrections.x == 1 && corrections.y == 1)) return;
    }
    scale_rows(results_, corrections);
  }

  // Each warp's results leave through the place of its queries.
  __device__ __forceinline__ void store_results(const AttentionJob& job) {
    sync_named_barrier(kFirstOwnBarrier + index_, kWarpgroupThreads);
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      uint32_t packed[4];
      pack_columns<T>(packed, results_, step);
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
  std::byte* shared_;
  AttentionRings<Tiling> rings_;
  int index_;
  int exchange_offset_ = 0;
  float scores_[Tiling::kTileKeys / 2];
  uint32_t weights_[kKeySteps][4];
  float results_[Tiling::kSliceSize / 2];
};

template <class Tiling>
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
    AttentionWarpgroup<Tiling> consumer(arguments, wgmma_attention_shared, warpgroup - 1);
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < arguments.jobs; job += gridDim.x) consumer.run(job);
  }
}

template <class Tiling>
void launch_wgmma_attention(const AttentionProblem& problem, const DeviceInfo& device, cudaStream_t stream) {
  const auto map_of = [&](const HeadTensor& tensor, int64_t tokens, int box_tokens) {
    return head_map<typename Tiling::T>(problem, tensor, tokens, box_tokens);
  };
  const int64_t query_blocks = ceil_div(problem.queries, Tiling::kQueries);
  const WgmmaAttentionArguments arguments{
      .query = map_of(problem.query, problem.queries, kWarpgroupQueries),
      .key = map_of(problem.key, problem.keys, Tiling::kTileKeys),
      .value = map_of(problem.value, problem.keys, Tiling::kTileKeys),
      .result = map_of(problem.result, problem.queries, kWarpQueries),
      .heads = static_cast<int>(problem.heads),
      .keys = static_cast<int>(problem.keys),
      .query_blocks = static_cast<int>(query_blocks),
      .jobs = static_cast<int>(query_blocks * problem.heads * problem.batch),
      .log2_scale = problem.log2_scale,
  };
  const int blocks = std::min(arguments.jobs, device.sm_count);
  launch_kernel(attend_with_wgmma<Tiling>, dim3(blocks), dim3(Tiling::kThreads), Tiling::kSharedBytes, stream,
                arguments);
}

template <class Tiling>
constexpr AttentionVariant wgmma_variant() {
  return {Tiling::kHeadSize, Tiling::kQueries, Tiling::kTileKeys, launch_wgmma_attention<Tiling>};
}

// Tiles of 80 keys hold a prompt's 77 tokens. More warpgroups are faster for each query, but fill the GPU less evenly.
template <SixteenBitFloat T>
AttentionVariants wgmma_variants() {
  static constexpr AttentionVariant kVariants[] = {
      wgmma_variant<WgmmaTiling<T, 40, 80, 4>>(),   wgmma_variant<WgmmaTiling<T, 40, 128, 3>>(),
      wgmma_variant<WgmmaTiling<T, 40, 128, 4>>(),  wgmma_variant<WgmmaTiling<T, 64, 80, 3>>(),
      wgmma_variant<WgmmaTiling<T, 64, 128, 2>>(),  wgmma_variant<WgmmaTiling<T, 64, 128, 3>>(),
      wgmma_variant<WgmmaTiling<T, 80, 80, 2>>(),   wgmma_variant<WgmmaTiling<T, 80, 128, 2>>(),
      wgmma_variant<WgmmaTiling<T, 128, 128, 2>>(), wgmma_variant<WgmmaTiling<T, 160, 64, 1>>(),
      wgmma_variant<WgmmaTiling<T, 160, 80, 2>>(),  wgmma_variant<WgmmaTiling<T, 512, 32, 1, 2>>(),
  };
  return kVariants;
}

}  // namespace headrace::cuda

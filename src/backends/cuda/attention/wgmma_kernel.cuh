// Flash attention on Hopper: one warp loads tiles with TMA while warpgroups multiply them with wgmma.
//
// Fuses both products, the scale and the softmax. Operands are 16-bit with vector rows and any other strides; the
// tensor maps pad heads and ragged tiles with zeros. Sums and the softmax are float32, and the weights are rounded
// once, for the second product. In one clock an SM does 16 exponentials or 4096 FLOPs, and a score costs one
// exponential and 4 * head size FLOPs: heads under 64 are bound by the first, and larger ones by the second.
#pragma once

#include "backends/cuda/attention/wgmma_seat.cuh"

namespace headrace::cuda {

// One computing warpgroup.
template <class Tiling>
class AttentionWarpgroup : WarpgroupSeat<Tiling> {
  using T = typename Tiling::T;
  using Seat = WarpgroupSeat<Tiling>;
  using Seat::arguments_, Seat::rings_, Seat::slice, Seat::own_queries, Seat::index_, Seat::pass_over;
  static constexpr int kDepthSteps = ceil_div(Tiling::kSliceSize, 16);
  static constexpr int kKeySteps = Tiling::kTileKeys / 16;
  // Steps of the queries that stay in registers, so that each tile reads less shared memory. Only the tilings of wide
  // heads on two warpgroups both gain from that and have the registers.
  static constexpr int kHeldSteps = Tiling::kConsumers == 2 && kDepthSteps >= 8 ? std::min(kDepthSteps, 12) : 0;
  // Named barriers.
  static constexpr int kFirstTurnBarrier = Seat::kFirstFreeBarrier;
  static constexpr int kExchangeBarrier = kFirstTurnBarrier + 4;

 public:
  __device__ __forceinline__ AttentionWarpgroup(const WgmmaAttentionArguments& arguments, std::byte* shared, int index)
      : Seat(arguments, shared, index), shared_(shared) {
    if (index_ == Tiling::kConsumers - 1) end_turn();
  }

  __device__ __forceinline__ void run(uint32_t job_index) {
    const int last_tile = (arguments_.keys - 1) / Tiling::kTileKeys;
    const int ragged_keys = arguments_.keys - last_tile * Tiling::kTileKeys;
    const QueryBlock job(arguments_, job_index, Tiling::kRowGroups);
    RunningSoftmax softmax;
    rings_.queries.wait_until_filled();
    if (Tiling::kRowGroups > 2 && index_ >= job.groups) return sit_out(last_tile);
#pragma unroll
    for (int i = 0; i < Tiling::kSliceSize / 2; ++i) results_[i] = 0;
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) load_matrices(queries_[step], this->matrix_address(step));
    if constexpr (Tiling::kOverlapsTiles) {
      attend_overlapped(softmax, last_tile, ragged_keys);
    } else {
      attend_tile_by_tile(softmax, last_tile, ragged_keys);
    }
    scale_rows(results_, softmax.normalizers());
    this->store_results(job, results_);
  }

 private:
  // A short job leaves the last warpgroup only the barriers to keep.
  __device__ __forceinline__ void sit_out(int last_tile) {
    if constexpr (Tiling::kOverlapsTiles) pass_over(rings_.keys);
#pragma unroll 1
    for (int turns = last_tile + (Tiling::kOverlapsTiles ? 0 : 1); turns > 0; --turns) {
      wait_for_turn();
      end_turn();
      pass_over(rings_.keys);
      pass_over(rings_.values);
    }
    if constexpr (Tiling::kOverlapsTiles) pass_over(rings_.values);
    pass_over(rings_.queries);
  }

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

  __device__ __forceinline__ uint32_t slice_offset() const {
    return slice() * Tiling::kSlicePanels * Tiling::kKeyPanelBytes;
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
    forget_registers(scores_);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      const int panel = step / kPanelSteps;
      const int column_bytes = step % kPanelSteps * 32;
      const MatrixDescriptor b = keys + (panel * Tiling::kKeyPanelBytes + column_bytes);
      if (step < kHeldSteps) {
        wgmma<T>(scores_, queries_[step], b, step > 0);
      } else {
        wgmma<T>(scores_, queries + (panel * Tiling::kQueryPanelBytes + column_bytes), b, step > 0);
      }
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

  std::byte* shared_;
  int exchange_offset_ = 0;
  float scores_[Tiling::kTileKeys / 2];
  uint32_t queries_[std::max(kHeldSteps, 1)][4], weights_[kKeySteps][4];
  float results_[Tiling::kSliceSize / 2];
};

template <class Tiling>
void launch_wgmma_attention(const AttentionProblem& problem, const DeviceInfo& device, cudaStream_t stream) {
  WgmmaAttentionArguments arguments{};
  arguments.key = head_map<typename Tiling::T>(problem, problem.key, problem.keys, Tiling::kTileKeys);
  arguments.value = head_map<typename Tiling::T>(problem, problem.value, problem.keys, Tiling::kTileKeys);
  launch_warpgroups<Tiling, AttentionWarpgroup<Tiling>>(problem, arguments, device, stream);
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

// Flash attention on mma.sync, for every GPU from sm_80 on and every problem.
//
// Fuses both products, the scale, the mask and the softmax. Operands have rows and any other strides; those without
// vector rows are copied element by element. Sums and the softmax are float32; in the 16-bit types the weights are
// rounded once, for the second product. A score costs 4 * head size FLOPs and one exponential, and a block reads its
// head's keys and values once, so long sequences are bound by the tensor cores and by the shared memory that feeds
// them.
#pragma once

#include "backends/cuda/attention/mma_masks.cuh"

namespace headrace::cuda {

template <class Tiling>
__global__ void __launch_bounds__(Tiling::kThreads) attend_with_mma(const __grid_constant__ AttentionProblem problem) {
  using T = typename Tiling::T;
  constexpr int kTileKeys = Tiling::kTileKeys;
  extern __shared__ __align__(16) std::byte mma_attention_shared[];
  std::byte* const key_tile = mma_attention_shared;
  std::byte* const value_tile = key_tile + Tiling::kValueOffset;
  std::byte* const query_tile = key_tile + Tiling::kQueryOffset;

  const auto query_blocks = static_cast<uint32_t>(ceil_div(problem.queries, Tiling::kQueries));
  const uint32_t head = blockIdx.x / query_blocks % static_cast<uint32_t>(problem.heads);
  const uint32_t batch = blockIdx.x / query_blocks / static_cast<uint32_t>(problem.heads);
  // Last queries first: under causality they take longest.
  const int64_t first_query = int64_t{query_blocks - 1 - blockIdx.x % query_blocks} * Tiling::kQueries;
  const int64_t key_end = problem.causal ? min(problem.keys, first_query + Tiling::kQueries) : problem.keys;
  const int64_t mask_offset = batch * problem.mask.batch_stride + head * problem.mask.head_stride;
  const HeadRows<Tiling> keys(problem.key, batch, head, problem.keys, problem.head_size);
  const HeadRows<Tiling> values(problem.value, batch, head, problem.keys, problem.head_size);

  constexpr int kSliceThreads = Tiling::kRowWarps * kWarpSize;
  const int slice = Tiling::kSlices > 1 ? threadIdx.x / kSliceThreads : 0;
  const int slice_offset = slice * Tiling::kSliceBytes;
  const int warp_row = warp_index() % Tiling::kRowWarps * Tiling::kRowTiles * 16;
  std::byte* const warp_corner = query_tile + warp_row * Tiling::kRowBytes + slice_offset;

  begin_kernel();
  HeadRows<Tiling>(problem.query, batch, head, problem.queries, problem.head_size)
      .template load<Tiling::kQueries>(query_tile, first_query);
  if constexpr (!Tiling::kQueriesShareTiles) keys.template load<kTileKeys>(key_tile, 0);
  wait_for_copies<0>();
  __syncthreads();
  QueryFragments<Tiling> queries(shared_address(warp_corner));
  if constexpr (Tiling::kQueriesShareTiles) {
    __syncthreads();
    keys.template load<kTileKeys>(key_tile, 0);
  }

  // The values load while the keys are multiplied, and the next keys while the values are.
  RunningSoftmax softmax[Tiling::kRowTiles];
  ResultFragments<Tiling> results = {};
  for (int64_t first_key = 0; first_key < key_end; first_key += kTileKeys) {
    wait_for_copies<0>();
    __syncthreads();
    values.template load<kTileKeys>(value_tile, first_key);
    ScoreFragments<Tiling> scores = {};
    add_scores<Tiling>(scores, queries, key_tile + slice_offset);

    const auto finish_values = [] {
      wait_for_copies<0>();
      __syncthreads();
    };
    if constexpr (Tiling::kSlices > 1) {
      sum_over_slices<Tiling::kSlices, kSliceThreads>(
          reinterpret_cast<float(&)[Tiling::kRowTiles * kTileKeys / 2]>(scores),
          reinterpret_cast<float4*>(key_tile + Tiling::kExchangeOffset), slice, threadIdx.x % kSliceThreads,
          finish_values);
    } else {
      finish_values();
    }

    const int tile_keys = static_cast<int>(min(problem.keys - first_key, int64_t{kTileKeys}));
    const float factor =
        restrict_scores<Tiling>(scores, problem, {mask_offset, first_query + warp_row, first_key, tile_keys});
    // Also after the last tile: with no branch around it, the copy mingles with the arithmetic.
    keys.template load<kTileKeys>(key_tile, first_key + kTileKeys);
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile)
      scale_rows(results[tile], softmax[tile].absorb(scores[tile], factor));
    add_weighted_values<Tiling>(results, scores, value_tile + slice_offset);
  }

  // The results leave through the queries' place, so that they are written in whole vectors.
  wait_for_copies<0>();
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
    scale_rows(results[tile], softmax[tile].normalizers());
    write_results<Tiling>(warp_corner + tile * 16 * Tiling::kRowBytes, results[tile]);
  }
  __syncthreads();
  HeadRows<Tiling>(problem.result, batch, head, problem.queries, problem.head_size)
      .template store<Tiling::kQueries>(query_tile, first_query);
}

template <class Tiling>
constexpr AttentionVariant mma_variant() {
  return {Tiling::kHeadSize, Tiling::kQueries, Tiling::kTileKeys,
          [](const AttentionProblem& problem, const DeviceInfo& /*device*/, cudaStream_t stream) {
            const int64_t blocks = problem.batch * problem.heads * ceil_div(problem.queries, Tiling::kQueries);
            launch_kernel(attend_with_mma<Tiling>, dim3(blocks), dim3(Tiling::kThreads), Tiling::kSharedBytes, stream,
                          problem);
          }};
}

// Two row tiles halve the reads of shared memory for each product, so a warp takes two wherever registers allow.
template <SixteenBitFloat T>
AttentionVariants sixteen_bit_mma_variants() {
  static constexpr AttentionVariant kVariants[] = {
      mma_variant<MmaTiling<T, 40, 64, 2>>(),  mma_variant<MmaTiling<T, 64, 64, 2>>(),
      mma_variant<MmaTiling<T, 80, 64, 2>>(),  mma_variant<MmaTiling<T, 128, 48, 2>>(),
      mma_variant<MmaTiling<T, 160, 64, 1>>(), mma_variant<MmaTiling<T, 512, 32, 1, 4, 2>>(),
  };
  return kVariants;
}

}  // namespace headrace::cuda

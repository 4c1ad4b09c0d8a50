// Both passes of attention's gradient on mma.sync, for every GPU from sm_80 on and every 16-bit problem.
//
// Operands have rows and any other strides; those without vector rows are copied element by element. Sums are float32,
// and P and dS are rounded once. A score costs 14 * head size FLOPs over the two passes. Each product reads the visited
// tile from shared memory, which bounds a warp that owns 16 rows; one that owns 32 is bound by the tensor cores.
#pragma once

#include "backends/cuda/attention/gradient_rows.cuh"
#include "backends/cuda/attention/mma_masks.cuh"

namespace headrace::cuda {

// The forward kernel's names hold in the query pass. In the key pass its "queries" are the keys that a block owns, and
// its "keys" are the queries that it visits.
template <class Element, int kHead, int kRows, int kRowTileCount, int kWarps, bool kOwnRowsInRegisters>
struct MmaGradientTiling : MmaTiling<Element, kHead, kRows, kRowTileCount, kWarps> {
  using Base = MmaTiling<Element, kHead, kRows, kRowTileCount, kWarps>;
  static constexpr bool kQueriesInRegisters = kOwnRowsInRegisters;

  static constexpr int kOwnTensorBytes = Base::kQueries * Base::kRowBytes;
  static constexpr int kTileTensorBytes = kRows * Base::kRowBytes;
  static constexpr int kStatisticBytes = kRows * sizeof(float);
  // One tile loads while the one before it is used.
  static constexpr int kStageBytes = 2 * kTileTensorBytes + kQueryStatistics * kStatisticBytes;
  static constexpr int kSharedBytes = 2 * kOwnTensorBytes + 2 * kStageBytes;

  static_assert(kSharedBytes <= 99 * 1024, "sm_86, sm_89 and sm_120 allow a block no more");
};

// A block's shared memory: its own rows of two tensors, and two stages for tiles of the other two.
template <class Tiling>
class GradientTiles {
 public:
  __device__ __forceinline__ explicit GradientTiles(std::byte* shared)
      : shared_(shared), warp_row_(warp_index() * Tiling::kRowTiles * 16) {}

  __device__ __forceinline__ int warp_row() const { return warp_row_; }
  __device__ __forceinline__ std::byte* own(int tensor) const { return shared_ + tensor * Tiling::kOwnTensorBytes; }
  __device__ __forceinline__ std::byte* warp_rows(int tensor) const {
    return own(tensor) + warp_row_ * Tiling::kRowBytes;
  }
  // The statistics are tensor 2.
  __device__ __forceinline__ std::byte* visited(int stage, int tensor) const {
    return own(2) + stage * Tiling::kStageBytes + tensor * Tiling::kTileTensorBytes;
  }
  __device__ __forceinline__ uint32_t statistics(int stage, int statistic) const {
    return shared_address(visited(stage, 2)) + statistic * Tiling::kStatisticBytes;
  }

  // Results leave through the place of the warp's own rows, so that they are written in whole vectors.
  __device__ __forceinline__ void write(int tensor, const ResultFragments<Tiling>& results) const {
    __syncwarp();
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
      write_results<Tiling>(warp_rows(tensor) + tile * 16 * Tiling::kRowBytes, results[tile]);
    }
  }

 private:
  std::byte* shared_;
  int warp_row_;
};

__device__ __forceinline__ void finish_block_copies() {
  wait_for_copies<0>();
  __syncthreads();
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::kThreads)
    differentiate_queries_with_mma(const __grid_constant__ AttentionGradientProblem problem) {
  constexpr int kTileKeys = Tiling::kTileKeys;
  extern __shared__ __align__(16) std::byte mma_gradient_shared[];
  const GradientTiles<Tiling> tiles(mma_gradient_shared);
  const auto blocks = static_cast<uint32_t>(ceil_div(problem.queries, Tiling::kQueries));
  const GradientJob job(blockIdx.x, blocks, 1, problem.heads);
  // Last queries first: under causality they take longest.
  const int64_t first_query = int64_t{blocks - 1 - job.block} * Tiling::kQueries;
  const int64_t warp_query = first_query + tiles.warp_row();
  const int64_t key_end = problem.causal ? min(problem.keys, first_query + Tiling::kQueries) : problem.keys;
  const int64_t mask_offset = job.at.batch * problem.mask.batch_stride + job.at.head * problem.mask.head_stride;
  const auto rows_of = [&](const HeadTensor& tensor, int64_t tokens) {
    return HeadRows<Tiling>(tensor, job.at.batch, job.at.head, tokens, problem.head_size);
  };
  const auto load_tile = [&](int stage, int64_t first_key) {
    rows_of(problem.key, problem.keys).template load<kTileKeys>(tiles.visited(stage, 0), first_key);
    rows_of(problem.value, problem.keys).template load<kTileKeys>(tiles.visited(stage, 1), first_key);
  };

  begin_kernel();
  rows_of(problem.query, problem.queries).template load<Tiling::kQueries>(tiles.own(0), first_query);
  rows_of(problem.dy, problem.queries).template load<Tiling::kQueries>(tiles.own(1), first_query);
  load_tile(0, 0);
  QueryRows<typename Tiling::T> rows[Tiling::kRowTiles];
#pragma unroll
  for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
    rows[tile].template begin<Tiling::kHeadSize, false>(problem, job.at, warp_query + 16 * tile);
  }
  finish_block_copies();
  QueryFragments<Tiling> queries(shared_address(tiles.warp_rows(0)));
  QueryFragments<Tiling> dy(shared_address(tiles.warp_rows(1)));

  ResultFragments<Tiling> dquery = {};
  int stage = 0;
  for (int64_t first_key = 0; first_key < key_end; first_key += kTileKeys, stage ^= 1) {
    // Also after the last tile, as in the forward kernel.
    load_tile(stage ^ 1, first_key + kTileKeys);
    ScoreFragments<Tiling> weights = {};
    add_scores<Tiling>(weights, queries, tiles.visited(stage, 0));
    const int tile_keys = static_cast<int>(min(problem.keys - first_key, int64_t{kTileKeys}));
    const float factor = restrict_scores<Tiling>(weights, problem, {mask_offset, warp_query, first_key, tile_keys});
    ScoreFragments<Tiling> dweights = {};
    add_scores<Tiling>(dweights, dy, tiles.visited(stage, 1));
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
      scale_rows(dquery[tile], rows[tile].weigh(weights[tile], factor));
      rows[tile].differentiate(dweights[tile], weights[tile]);
    }
    add_weighted_values<Tiling>(dquery, dweights, tiles.visited(stage, 0));
    finish_block_copies();
  }

#pragma unroll
  for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
    scale_rows(dquery[tile], rows[tile].finish(problem, job.at, warp_query + 16 * tile, problem.mask.data != nullptr));
  }
  tiles.write(0, dquery);
  __syncthreads();
  rows_of(problem.dquery, problem.queries).template store<Tiling::kQueries>(tiles.own(0), first_query);
}

// restrict_scores for the key pass, where `place` names a tile's rows "queries" and its columns "keys".
template <class Tiling>
__device__ __forceinline__ float restrict_turned_scores(ScoreFragments<Tiling>& scores, const AttentionProblem& problem,
                                                        const ScorePlace& place, uint32_t peaks) {
  const bool masked = problem.mask.data != nullptr;
  // How many of the tile's queries come before the warp's first key.
  const int64_t lead = place.first_query - place.first_key;
  if (!masked && !(problem.causal && lead + 16 * Tiling::kRowTiles > 0)) return problem.log2_scale;

#pragma unroll
  for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
    scale_rows(scores[tile], {problem.log2_scale, problem.log2_scale});
  }
  if (masked) {
    AttentionMask turned = problem.mask;
    turned.query_stride = problem.mask.key_stride;
    turned.key_stride = problem.mask.query_stride;
    add_mask<Tiling>(scores, turned, problem.keys, place);
  }
#pragma unroll
  for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
    if (masked) {
      change_by_column(scores[tile], peaks, [](float score, float peak) { return score - peak; });
      hide_columns(scores[tile], place.keys, place.keys);
      continue;
    }
    const int first_seen = static_cast<int>(lead) + 16 * tile - first_fragment_column();
#pragma unroll
    for (int i = 0; i < Tiling::kTileKeys / 2; ++i) {
      if (fragment_column_offset(i) < first_seen + fragment_row(fragment_half(i))) scores[tile][i] = -INFINITY;
    }
  }
  return 1;
}

template <class Tiling>
__global__ void __launch_bounds__(Tiling::kThreads)
    differentiate_keys_with_mma(const __grid_constant__ AttentionGradientProblem problem) {
  constexpr int kBlockKeys = Tiling::kQueries;
  constexpr int kTileQueries = Tiling::kTileKeys;
  extern __shared__ __align__(16) std::byte mma_gradient_shared[];
  const GradientTiles<Tiling> tiles(mma_gradient_shared);
  const GradientJob job(blockIdx.x, ceil_div(problem.keys, kBlockKeys), problem.splits, problem.heads);
  const int64_t first_key = int64_t{job.block} * kBlockKeys;
  const int64_t warp_key = first_key + tiles.warp_row();
  const int64_t split_queries = problem.split_tiles * kTileQueries;
  const int64_t query_begin =
      max(job.split * split_queries, problem.causal ? first_key / kTileQueries * kTileQueries : 0);
  const int64_t query_end = min((job.split + 1) * split_queries, problem.queries);
  const int64_t mask_offset = job.at.batch * problem.mask.batch_stride + job.at.head * problem.mask.head_stride;
  const auto rows_of = [&](const HeadTensor& tensor, int64_t tokens) {
    return HeadRows<Tiling>(tensor, job.at.batch, job.at.head, tokens, problem.head_size);
  };
  const auto load_tile = [&](int stage, int64_t first_query) {
    constexpr int kLanes = kVectorBytes / sizeof(float);
    const auto statistic = static_cast<QueryStatistic>(threadIdx.x / (kTileQueries / kLanes));
    const int column = threadIdx.x % (kTileQueries / kLanes) * kLanes;
    copy_async_if(statistic < (problem.mask.data != nullptr ? kQueryStatistics : kPeak),
                  tiles.statistics(stage, statistic) + column * sizeof(float),
                  statistics_of(problem, job.at, statistic) + first_query + column,
                  first_query + column < problem.padded_queries);
    rows_of(problem.query, problem.queries).template load<kTileQueries>(tiles.visited(stage, 0), first_query);
    rows_of(problem.dy, problem.queries).template load<kTileQueries>(tiles.visited(stage, 1), first_query);
  };

  begin_kernel();
  rows_of(problem.key, problem.keys).template load<kBlockKeys>(tiles.own(0), first_key);
  rows_of(problem.value, problem.keys).template load<kBlockKeys>(tiles.own(1), first_key);
  load_tile(0, query_begin);
  finish_block_copies();
  QueryFragments<Tiling> keys(shared_address(tiles.warp_rows(0)));
  QueryFragments<Tiling> values(shared_address(tiles.warp_rows(1)));

  ResultFragments<Tiling> dkey = {};
  ResultFragments<Tiling> dvalue = {};
  int stage = 0;
  for (int64_t first_query = query_begin; first_query < query_end; first_query += kTileQueries, stage ^= 1) {
    load_tile(stage ^ 1, first_query + kTileQueries);
    ScoreFragments<Tiling> weights = {};
    add_scores<Tiling>(weights, keys, tiles.visited(stage, 0));
    const int tile_queries = static_cast<int>(min(problem.queries - first_query, int64_t{kTileQueries}));
    const float factor = restrict_turned_scores<Tiling>(
        weights, problem, {mask_offset, warp_key, first_query, tile_queries}, tiles.statistics(stage, kPeak));
    ScoreFragments<Tiling> dweights = {};
    add_scores<Tiling>(dweights, values, tiles.visited(stage, 1));
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
      weigh_columns(weights[tile], factor, tiles.statistics(stage, kLogTotal));
      differentiate_columns(dweights[tile], weights[tile], tiles.statistics(stage, kOffset));
    }
    add_weighted_values<Tiling>(dvalue, weights, tiles.visited(stage, 1));
    add_weighted_values<Tiling>(dkey, dweights, tiles.visited(stage, 0));
    finish_block_copies();
  }

#pragma unroll
  for (int tile = 0; tile < Tiling::kRowTiles; ++tile) scale_rows(dkey[tile], {problem.scale, problem.scale});
  if (problem.splits > 1) {
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
      write_partial_sums(problem, job.at, job.split, 0, warp_key + 16 * tile, dkey[tile]);
      write_partial_sums(problem, job.at, job.split, 1, warp_key + 16 * tile, dvalue[tile]);
    }
    return;
  }
  tiles.write(0, dkey);
  tiles.write(1, dvalue);
  __syncthreads();
  rows_of(problem.dkey, problem.keys).template store<kBlockKeys>(tiles.own(0), first_key);
  rows_of(problem.dvalue, problem.keys).template store<kBlockKeys>(tiles.own(1), first_key);
}

// Registers limit an SM to about this many of these kernels' threads.
constexpr int kMmaGradientThreadsPerSm = 256;

template <class Tiling>
constexpr GradientVariant mma_query_pass() {
  return {Tiling::kHeadSize, Tiling::kQueries, Tiling::kTileKeys, kMmaGradientThreadsPerSm / Tiling::kThreads,
          [](const AttentionGradientProblem& problem, const DeviceInfo& /*device*/, cudaStream_t stream) {
            const int64_t blocks = problem.batch * problem.heads * ceil_div(problem.queries, Tiling::kQueries);
            launch_kernel(differentiate_queries_with_mma<Tiling>, dim3(blocks), dim3(Tiling::kThreads),
                          Tiling::kSharedBytes, stream, problem);
          }};
}

template <class Tiling>
constexpr GradientVariant mma_key_pass() {
  return {Tiling::kHeadSize, Tiling::kQueries, Tiling::kTileKeys, kMmaGradientThreadsPerSm / Tiling::kThreads,
          [](const AttentionGradientProblem& problem, const DeviceInfo& /*device*/, cudaStream_t stream) {
            const int64_t blocks = problem.batch * problem.heads * ceil_div(problem.keys, Tiling::kQueries);
            launch_kernel(differentiate_keys_with_mma<Tiling>, dim3(blocks * problem.splits), dim3(Tiling::kThreads),
                          Tiling::kSharedBytes, stream, problem);
          }};
}

template <SixteenBitFloat T>
GradientVariants mma_gradient_variants() {
  static constexpr GradientVariant kQueryPass[] = {
      mma_query_pass<MmaGradientTiling<T, 40, 64, 2, 4, true>>(),
      mma_query_pass<MmaGradientTiling<T, 64, 48, 2, 4, false>>(),
      mma_query_pass<MmaGradientTiling<T, 80, 64, 1, 4, true>>(),
      mma_query_pass<MmaGradientTiling<T, 128, 48, 1, 4, true>>(),
      mma_query_pass<MmaGradientTiling<T, 160, 32, 1, 4, true>>(),
  };
  static constexpr GradientVariant kKeyPass[] = {
      mma_key_pass<MmaGradientTiling<T, 40, 48, 2, 4, true>>(),
      mma_key_pass<MmaGradientTiling<T, 64, 32, 2, 4, false>>(),
      mma_key_pass<MmaGradientTiling<T, 80, 64, 1, 4, true>>(),
      mma_key_pass<MmaGradientTiling<T, 128, 32, 1, 4, true>>(),
      mma_key_pass<MmaGradientTiling<T, 160, 32, 1, 4, false>>(),
  };
  return {kQueryPass, kKeyPass};
}

}  // namespace headrace::cuda

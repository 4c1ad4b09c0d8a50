// How the Hopper kernels of attention's gradient divide their work and their shared memory, and the warp that loads
// their tiles.
//
// The two passes mirror each other. A block owns rows of two tensors and visits tiles of the other two:
//                 owns          visits
//   query pass    query, dy     key, value
//   key pass      key, value    query, dy, and their statistics
// The product of the first of each pair gives scores, and that of the second dP.
#pragma once

#include "backends/cuda/attention/gradient_rows.cuh"
#include "backends/cuda/attention/wgmma_pipeline.cuh"

namespace headrace::cuda {

enum class GradientPass : uint8_t { kQueries, kKeys };

// kWarpgroups warpgroups compute, and each owns 64 rows. With kOverlap, one tile's sums are added while the next one's
// weights are worked out, which takes more registers.
template <class Element, GradientPass kPass, int kHead, int kRows, int kWarpgroups, bool kOverlap>
struct WgmmaGradientTiling {
  using T = Element;
  using Registers = WgmmaTiling<T, 64, 64, kWarpgroups>;
  static constexpr bool kOwnsKeys = kPass == GradientPass::kKeys;
  static constexpr int kHeadSize = kHead;
  static constexpr int kTileRows = kRows;
  static constexpr int kConsumers = kWarpgroups;
  static constexpr bool kOverlapsTiles = kOverlap;
  // Starting their products in a fixed order keeps the warpgroups out of step. Otherwise it was measured not to pay.
  static constexpr bool kTakesTurns = kConsumers == 4 || (kConsumers > 1 && kOverlap);

  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kBlockRows = kConsumers * kWarpgroupQueries;
  static constexpr int kPanels = ceil_div(kHeadSize, kPanelSize);

  static constexpr int kOwnPanelBytes = kWarpgroupQueries * kPanelRowBytes;
  static constexpr int kOwnTensorBytes = kPanels * kOwnPanelBytes;
  static constexpr int kOwnBytes = kConsumers * 2 * kOwnTensorBytes;
  static constexpr int kTilePanelBytes = kTileRows * kPanelRowBytes;
  static constexpr int kTileTensorBytes = kPanels * kTilePanelBytes;
  static constexpr int kStatisticBytes = kOwnsKeys ? kTileRows * sizeof(float) : 0;
  static constexpr int kTileBytes = 2 * kTileTensorBytes + 2 * kStatisticBytes;
  static constexpr int kStageBytes = round_up(kTileBytes, kTileAlignmentBytes);

  // Hopper allows a block 227 KiB; the rest is for the barriers.
  static constexpr int kBudgetBytes = 226 * 1024;
  static constexpr int kOwnStages = 2 * kOwnBytes + 3 * kStageBytes <= kBudgetBytes ? 2 : 1;
  static constexpr int kTileOffset = kOwnStages * kOwnBytes;
  static constexpr int kTileStages = std::min((kBudgetBytes - kTileOffset) / kStageBytes, 5);
  static constexpr int kBarrierOffset = kTileOffset + kTileStages * kStageBytes;
  static constexpr int kSharedBytes = kBarrierOffset + 2 * (kOwnStages + kTileStages) * Barrier::kBytes;

  static_assert(kTileStages >= 2 && kTileRows % kStatisticsGroup == 0);
};

struct WgmmaGradientArguments {
  CUtensorMap own[2], visited[2], results[2];  // Axes: size, token, head, batch.
  CUtensorMap statistics;                      // Axes: query, statistic, head of the batch.
  AttentionGradientProblem problem;
  int blocks;  // Of one head.
  int splits, split_tiles, tiles;
  int jobs;  // Over all heads and the batch. A thread block takes every gridDim.x-th.

  __device__ __forceinline__ GradientJob job(uint32_t index) const {
    return GradientJob(index, blocks, splits, problem.heads);
  }
  __device__ __forceinline__ int tile_count(const GradientJob& job) const {
    return min(split_tiles, tiles - job.split * split_tiles);
  }
};

template <class Tiling>
struct GradientRings {
  using OwnRing = TileRing<Tiling::kOwnStages, Tiling::kOwnBytes>;
  using VisitedRing = TileRing<Tiling::kTileStages, Tiling::kStageBytes>;

  OwnRing own;
  VisitedRing visited;

  __device__ __forceinline__ explicit GradientRings(uint32_t shared)
      : own(shared, Barrier{shared + Tiling::kBarrierOffset}),
        visited(shared + Tiling::kTileOffset, Barrier{shared + Tiling::kBarrierOffset}[OwnRing::kBarriers]) {}

  __device__ __forceinline__ void init() const {
    own.init(4 * Tiling::kConsumers);
    visited.init(4 * Tiling::kConsumers);
    fence_barrier_init();
  }
};

// Run by one thread. Tiles go from last to first, so that only a job's first can be ragged.
template <class Tiling>
__device__ __forceinline__ void load_gradient_tiles(const WgmmaGradientArguments& arguments,
                                                    GradientRings<Tiling> rings) {
  for (uint32_t index = blockIdx.x; index < arguments.jobs; index += gridDim.x) {
    const GradientJob job = arguments.job(index);
    const auto load_pair = [&](uint32_t to, const CUtensorMap(&maps)[2], Barrier filled, int panel_bytes, int token) {
#pragma unroll
      for (int i = 0; i < 2 * Tiling::kPanels; ++i) {
        load_box(to + i * panel_bytes, maps[i / Tiling::kPanels], filled,
                 {i % Tiling::kPanels * kPanelSize, token, job.at.head, job.at.batch});
      }
    };
    rings.own.claim();
#pragma unroll 1
    for (int group = 0; group < Tiling::kConsumers; ++group) {
      load_pair(rings.own.tile() + group * 2 * Tiling::kOwnTensorBytes, arguments.own, rings.own.filled(),
                Tiling::kOwnPanelBytes, job.block * Tiling::kBlockRows + group * kWarpgroupQueries);
    }
    rings.own.advance();

    const int first_tile = job.split * arguments.split_tiles;
#pragma unroll 1
    for (int tile = first_tile + arguments.tile_count(job) - 1; tile >= first_tile; --tile) {
      auto& ring = rings.visited;
      ring.claim(Tiling::kTileBytes);
      load_pair(ring.tile(), arguments.visited, ring.filled(), Tiling::kTilePanelBytes, tile * Tiling::kTileRows);
      if constexpr (Tiling::kOwnsKeys) {
        load_box(ring.tile() + 2 * Tiling::kTileTensorBytes, arguments.statistics, ring.filled(),
                 {tile * Tiling::kTileRows, 0, job.at.batch * static_cast<int>(arguments.problem.heads) + job.at.head});
      }
      ring.advance();
    }
  }
}

}  // namespace headrace::cuda

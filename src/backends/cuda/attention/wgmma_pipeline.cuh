// How the Hopper attention kernel divides its work and its shared memory, and the warp that loads its tiles.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/jobs.h"
#include "backends/cuda/attention/problem.h"
#include "backends/cuda/hopper.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/tensor_map.h"

namespace headrace::cuda {

// A tile is cut along the head into panels, whose rows are as long as the widest swizzle.
constexpr int kPanelRowBytes = 128;
constexpr int kPanelSize = kPanelRowBytes / 2;
constexpr int kWarpQueries = 16;

// kRowGroups x kSlices warpgroups compute. Each takes 64 queries and one of kSlices slices of the head.
// kKeyBytes is the size of an element of the keys and values, and no copy writes the kSpareBytes after their tiles.
template <class Element, int kHead, int kKeys, int kRowGroupCount, int kSliceCount = 1, int kKeyBytes = 2,
          int kSpareBytes = 0>
struct WgmmaTiling {
  using T = Element;
  static constexpr int kHeadSize = kHead;
  static constexpr int kTileKeys = kKeys;
  static constexpr int kRowGroups = kRowGroupCount;
  static constexpr int kSlices = kSliceCount;

  static constexpr int kConsumers = kRowGroups * kSlices;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupThreads;
  static constexpr int kQueries = kRowGroups * kWarpgroupQueries;
  static constexpr int kSliceSize = kHeadSize / kSlices;
  static constexpr int kPanels = ceil_div(kHeadSize, kPanelSize);
  static constexpr int kSlicePanels = kPanels / kSlices;

  // Four warpgroups have too few registers to hold one tile's weights beside the next tile's scores.
  static constexpr bool kOverlapsTiles = kConsumers < 4;

  // A block starts with an equal share of the 64 Ki registers for each thread; the loader then gives most of its away.
  static constexpr int kLoaderRegisters = kConsumers == 3 ? 32 : 24;
  static constexpr int kConsumerRegisters =
      (65536 / kThreads / 8 * 8 * (kConsumers + 1) - kLoaderRegisters) / kConsumers / 8 * 8;

  static constexpr int kQueryPanelBytes = kWarpgroupQueries * kPanelRowBytes;
  static constexpr int kQueryTileBytes = kRowGroups * kPanels * kQueryPanelBytes;
  static constexpr int kKeyPanelBytes = kTileKeys * kPanelRowBytes;
  static constexpr int kKeyPanels = kPanels * kKeyBytes / 2;
  static constexpr int kKeyTileBytes = kKeyPanels * kKeyPanelBytes + kSpareBytes;
  static constexpr int kExchangeBytes = kSlices > 1 ? sizeof(float) * kSlices* kQueries* kTileKeys : 0;

  // Hopper allows a block 227 KiB; the rest is for the barriers.
  static constexpr int kTileBudgetBytes = 224 * 1024 - 2 * kExchangeBytes;
  static constexpr int kQueryStages = 2 * kQueryTileBytes + 4 * kKeyTileBytes <= kTileBudgetBytes ? 2 : 1;
  static constexpr int kKeyStages =
      std::min((kTileBudgetBytes - kQueryStages * kQueryTileBytes) / (2 * kKeyTileBytes), 3);

  static constexpr int kKeyOffset = kQueryStages * kQueryTileBytes;
  static constexpr int kValueOffset = kKeyOffset + kKeyStages * kKeyTileBytes;
  static constexpr int kExchangeOffset = kValueOffset + kKeyStages * kKeyTileBytes;
  static constexpr int kBarrierOffset = kExchangeOffset + 2 * kExchangeBytes;
  static constexpr int kSharedBytes = kBarrierOffset + 2 * (kQueryStages + 2 * kKeyStages) * Barrier::kBytes;

  static_assert(kKeyStages >= 2 && kTileKeys % 16 == 0 && kPanels % kSlices == 0);
};

// For copies of one panel of `box_tokens` tokens.
template <SixteenBitFloat T>
CUtensorMap head_map(const AttentionProblem& problem, const HeadTensor& tensor, int64_t tokens, int box_tokens) {
  return make_tensor_map(std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16, tensor.data,
                         {{problem.head_size, 1, kPanelSize},
                          {tokens, tensor.token_stride, box_tokens},
                          {problem.heads, tensor.head_stride},
                          {problem.batch, tensor.batch_stride}},
                         kPanelRowBytes);
}

struct WgmmaAttentionArguments {
  CUtensorMap query, key, value, result;  // Axes: size, token, head, batch.
  int heads, keys;
  AttentionJobs jobs;
  float log2_scale;
  const float2* units;  // In fp8, of each tile's keys and values.
};

// A job, in the coordinates of the tensors.
struct QueryBlock {
  int first_query, groups, head, batch;

  __device__ __forceinline__ QueryBlock(const WgmmaAttentionArguments& arguments, uint32_t index, int whole_groups) {
    const AttentionJob job = arguments.jobs.at(index, whole_groups);
    first_query = job.first_group * kWarpgroupQueries;
    groups = job.groups;
    head = static_cast<uint32_t>(job.head) % arguments.heads;
    batch = static_cast<uint32_t>(job.head) / arguments.heads;
  }
};

// One thread's place in a ring of tiles that the loader fills and the computing warps release.
template <int kStages, int kTileBytes>
class TileRing {
 public:
  static constexpr int kBarriers = 2 * kStages;

  __device__ __forceinline__ TileRing(uint32_t tiles, Barrier barriers) : tiles_(tiles), barriers_(barriers) {}

  __device__ __forceinline__ void init(int releasing_warps) const {
    for (int stage = 0; stage < kStages; ++stage) {
      barriers_[stage].init(1);
      barriers_[kStages + stage].init(releasing_warps);
    }
  }

  __device__ __forceinline__ uint32_t tile() const { return tiles_ + stage_ * kTileBytes; }
  __device__ __forceinline__ Barrier filled() const { return barriers_[stage_]; }
  __device__ __forceinline__ void wait_until_filled() const { filled().wait(parity_); }

  // The loader's first step on a tile.
  __device__ __forceinline__ void claim(uint32_t bytes = kTileBytes) const {
    released().wait(parity_ ^ 1);
    filled().arrive_expecting(bytes);
  }

  // A whole warp's last step on a tile.
  __device__ __forceinline__ void release() {
    if (threadIdx.x % kWarpSize == 0) released().arrive();
    advance();
  }

  __device__ __forceinline__ void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

 private:
  __device__ __forceinline__ Barrier released() const { return barriers_[kStages + stage_]; }

  uint32_t tiles_;
  Barrier barriers_;
  uint32_t stage_ = 0;
  uint32_t parity_ = 0;
};

template <class Tiling>
struct AttentionRings {
  using QueryRing = TileRing<Tiling::kQueryStages, Tiling::kQueryTileBytes>;
  using KeyRing = TileRing<Tiling::kKeyStages, Tiling::kKeyTileBytes>;

  QueryRing queries;
  KeyRing keys, values;

  __device__ __forceinline__ explicit AttentionRings(uint32_t shared)
      : queries(shared, Barrier{shared + Tiling::kBarrierOffset}),
        keys(shared + Tiling::kKeyOffset, Barrier{shared + Tiling::kBarrierOffset}[QueryRing::kBarriers]),
        values(shared + Tiling::kValueOffset,
               Barrier{shared + Tiling::kBarrierOffset}[QueryRing::kBarriers + KeyRing::kBarriers]) {}

  __device__ __forceinline__ void init() const {
    constexpr int kWarps = 4 * Tiling::kConsumers;
    queries.init(kWarps);
    keys.init(kWarps);
    values.init(kWarps);
    fence_barrier_init();
  }
};

// Run by one thread. Keys go from last to first, so that only a job's first tile can be ragged.
template <class Tiling>
__device__ __forceinline__ void load_attention_tiles(const WgmmaAttentionArguments& arguments,
                                                     AttentionRings<Tiling> rings) {
  for (uint32_t index = blockIdx.x; index < arguments.jobs.count; index += gridDim.x) {
    const QueryBlock job(arguments, index, Tiling::kRowGroups);
    rings.queries.claim(job.groups * Tiling::kPanels * Tiling::kQueryPanelBytes);
#pragma unroll 1
    for (int panel = 0; panel < job.groups * Tiling::kPanels; ++panel) {
      load_box(rings.queries.tile() + panel * Tiling::kQueryPanelBytes, arguments.query, rings.queries.filled(),
               {panel % Tiling::kPanels * kPanelSize, job.first_query + panel / Tiling::kPanels * kWarpgroupQueries,
                job.head, job.batch});
    }
    rings.queries.advance();

    const auto load = [&](auto& ring, const CUtensorMap& map, int first_key) {
      ring.claim(Tiling::kKeyPanels * Tiling::kKeyPanelBytes);
#pragma unroll
      for (int panel = 0; panel < Tiling::kKeyPanels; ++panel) {
        load_box(ring.tile() + panel * Tiling::kKeyPanelBytes, map, ring.filled(),
                 {panel * kPanelSize, first_key, job.head, job.batch});
      }
      ring.advance();
    };
    // In the order of use: a tile's values are needed together with the next tile's keys.
    int first_key = (arguments.keys - 1) / Tiling::kTileKeys * Tiling::kTileKeys;
    load(rings.keys, arguments.key, first_key);
#pragma unroll 1
    for (; first_key >= 0; first_key -= Tiling::kTileKeys) {
      if (first_key > 0) load(rings.keys, arguments.key, first_key - Tiling::kTileKeys);
      load(rings.values, arguments.value, first_key);
    }
  }
}

}  // namespace headrace::cuda

// Applies masks and causality to a warp's tile of scores, in the mma.sync attention kernels.
#pragma once

#include <cfloat>

#include "backends/cuda/attention/mma_tiles.cuh"

namespace headrace::cuda {

// What a mask element adds to a score, in units of log2.
template <class Element>
__device__ __forceinline__ float mask_term(Element element) {
  if constexpr (std::is_same_v<Element, bool>) {
    return element ? 0.0F : -INFINITY;
  } else {
    // Models mask with the type's lowest number. It has to stay finite: a whole row of it attends to every key alike.
    const auto term = static_cast<float>(element);
    const float scaled = term * kLog2E;
    return scaled == -INFINITY && term != -INFINITY ? -FLT_MAX : scaled;
  }
}

// Where a warp's tile of scores lies.
struct ScorePlace {
  int64_t mask_offset;  // Of the head.
  int64_t first_query, first_key;
  int keys;  // How many of the tile's exist.
};

// Rows and columns past the end repeat the last one, so that no load needs a branch; they are dropped later.
// The loop stays rolled, which puts the terms on the stack: unrolled, it makes unmasked problems spill registers too.
template <class Element, class Tiling>
__device__ __forceinline__ void read_mask(ScoreFragments<Tiling>& terms, const AttentionMask& mask, int64_t queries,
                                          const ScorePlace& place) {
  const Element* const first_column =
      static_cast<const Element*>(mask.data) + place.mask_offset + place.first_key * mask.key_stride;
#pragma unroll 8
  for (int i = 0; i < Tiling::kTileKeys / 2; ++i) {
    const int column = min(first_fragment_column() + fragment_column_offset(i), place.keys - 1);
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
      const int64_t query = min(place.first_query + 16 * tile + fragment_row(fragment_half(i)), queries - 1);
      terms[tile][i] = mask_term(first_column[query * mask.query_stride + column * mask.key_stride]);
    }
  }
}

template <class Tiling>
__device__ __forceinline__ void add_mask(ScoreFragments<Tiling>& scores, const AttentionMask& mask, int64_t queries,
                                         const ScorePlace& place) {
  ScoreFragments<Tiling> terms;
  if (mask.is_bool) {
    read_mask<bool, Tiling>(terms, mask, queries, place);
  } else {
    read_mask<typename Tiling::T, Tiling>(terms, mask, queries, place);
  }
#pragma unroll
  for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < Tiling::kTileKeys / 2; ++i) scores[tile][i] += terms[tile][i];
  }
}

// Applies the mask, causality and the end of the keys. Returns the factor that the scores still lack.
template <class Tiling>
__device__ __forceinline__ float restrict_scores(ScoreFragments<Tiling>& scores, const AttentionProblem& problem,
                                                 const ScorePlace& place) {
  using T = typename Tiling::T;
  float factor = problem.log2_scale;
  if constexpr (Tiling::kIsPlain) {
    // It runs at most once. As an `if`, the compiler would test every score of every tile.
#pragma unroll 1
    for (int keys = place.keys; keys < Tiling::kTileKeys; keys += Tiling::kTileKeys) {
#pragma unroll
      for (int tile = 0; tile < Tiling::kRowTiles; ++tile) hide_columns(scores[tile], keys, keys);
    }
    return factor;
  }
  // Leaving the factor to the softmax saves an instruction a score, but costs the last bits of very large scores.
  if (!SixteenBitFloat<T> || problem.mask.data != nullptr || !(factor > 0)) {
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile) scale_rows(scores[tile], {factor, factor});
    factor = 1;
  }
  const int64_t causal_end = problem.causal ? place.first_query + 1 - place.first_key : Tiling::kTileKeys;
  const int first_row_end = static_cast<int>(min(causal_end, int64_t{place.keys}));
  if (problem.mask.data == nullptr && first_row_end == Tiling::kTileKeys) return factor;

  if (problem.mask.data != nullptr) add_mask<Tiling>(scores, problem.mask, problem.queries, place);
#pragma unroll
  for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
    const int end = first_row_end + 16 * tile;
    hide_columns(scores[tile], min(end + fragment_row(0), place.keys), min(end + fragment_row(1), place.keys));
  }
  return factor;
}

}  // namespace headrace::cuda

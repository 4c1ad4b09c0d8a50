// What the 128x128 kernels of the sm_80 path share: how a step of the depth lies in shared memory, and its products.
#pragma once

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/products/multiply.h"
#include "backends/cuda/products/tile.cuh"

namespace headrace::cuda::sm80 {

constexpr int kThreads = 128;
constexpr int kStages = 3;
constexpr int kStepBytes = kSm80Tile.step_bytes;
constexpr int kOperandBytes = kTileRows * kStepBytes;
constexpr int kStageBytes = 2 * kOperandBytes;
constexpr int kRowVectors = kStepBytes / kVectorBytes;
constexpr int kWarpRows = 64;  // And as many columns.
constexpr int kBlocks = kWarpRows / 16;
static_assert(kSm80Tile.columns == kTileRows && kThreads / kRowVectors == kBandColumns);

using WarpSums = float[kBlocks][kWarpRows / 2];

// Swizzled, so that the same vector of eight successive rows covers all banks.
__device__ __forceinline__ uint32_t vector_offset(int row, int vector) {
  return row * kStepBytes + (vector ^ (row / 2 % kRowVectors)) * kVectorBytes;
}

// Turned weights have a row of the tile's columns for each depth.
constexpr int kTurnedRowVectors = kSm80Tile.columns / kThreadColumns;
constexpr int kTurnedRowBytes = kTurnedRowVectors * kVectorBytes;
constexpr int kTurnedRowsAtOnce = kThreads / kTurnedRowVectors;

__device__ __forceinline__ uint32_t turned_offset(int depth, int vector) {
  return depth * kTurnedRowBytes + (vector ^ (depth % 8)) * kVectorBytes;
}

// A thread copies the same vector of one row in each band, of both operands.
constexpr int kCopies = kTileRows / kBandColumns;

__device__ __forceinline__ int row_in_band() { return threadIdx.x / kRowVectors; }

// The row of the weight that this thread copies into a band of the tile, in the order that TileSums asks for.
__device__ __forceinline__ int64_t column_to_copy(const Product& product, const Tile& tile, int band) {
  const int place = row_in_band();
  const int64_t first = product.gates_in_tile() ? (int64_t{tile.column_tile} * 2 + band / 2) * kBandColumns +
                                                      band % 2 * (product.parts[tile.part].columns / 2)
                                                : (int64_t{tile.column_tile} * kCopies + band) * kBandColumns;
  return first + place % 8 / 2 * 8 + place / 8 * 2 + place % 2;
}

template <class T>
__device__ __forceinline__ void load_fragment(uint32_t (&to)[4], uint32_t address) {
  load_matrices(to, address);
  if constexpr (std::is_same_v<T, float>) {
#pragma unroll
    for (uint32_t& bits : to) bits = round_to_tf32(__uint_as_float(bits));
  }
}

// A warp's operands for half a step.
template <class T, bool kTurned>
class Fragments {
 public:
  __device__ __forceinline__ void load(uint32_t stage, int half) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const uint32_t rows = stage + vector_offset(warp / 2 * kWarpRows + lane % 16, 2 * half + lane / 16);
    const uint32_t columns =
        stage + kOperandBytes + vector_offset(warp % 2 * kWarpRows + lane / 16 * 8 + lane % 8, 2 * half + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      load_fragment<T>(a_[i], rows + 16 * i * kStepBytes);
      if constexpr (kTurned) {
        load_matrices_transposed(b_[i], stage + kOperandBytes + 16 * half * kTurnedRowBytes +
                                            turned_offset(lane % 16, warp % 2 * 8 + 2 * i + lane / 16));
      } else {
        load_fragment<T>(b_[i], columns + 16 * i * kStepBytes);
      }
    }
  }

  __device__ __forceinline__ void add_to(WarpSums& sums) const {
    using Quad = float[4];
#pragma unroll
    for (int j = 0; j < 2 * kBlocks; ++j) {
      const uint32_t* pair = &b_[j / 2][j % 2 * 2];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        Quad& quad = reinterpret_cast<Quad&>(sums[i][4 * j]);
        if constexpr (std::is_same_v<T, float>) {
          mma_16x8x8_tf32(quad, a_[i], pair[0], pair[1]);
        } else if constexpr (std::is_same_v<T, Fp8>) {
          mma_16x8x32_fp8(quad, a_[i], pair[0], pair[1]);
        } else {
          mma_16x8x16<T>(quad, a_[i], pair[0], pair[1]);
        }
      }
    }
  }

 private:
  uint32_t a_[kBlocks][4], b_[kBlocks][4];
};

// The same sums in the same registers, in true float32.
__device__ __forceinline__ void multiply_exactly(WarpSums& sums, const char* rows, const char* columns) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int vector = 0; vector < kRowVectors; ++vector) {
    float4 a[2 * kBlocks];
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      a[i] = *reinterpret_cast<const float4*>(rows + 8 * i * kStepBytes + vector_offset(lane / 4, vector));
    }
#pragma unroll
    for (int j = 0; j < kWarpRows / 4; ++j) {
      const auto b = *reinterpret_cast<const float4*>(columns + (j / 2 * 8 + j % 2) * kStepBytes +
                                                      vector_offset(lane % 4 * 2, vector));
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& sum = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
        sum = fmaf(a[i].w, b.w, fmaf(a[i].z, b.z, fmaf(a[i].y, b.y, fmaf(a[i].x, b.x, sum))));
      }
    }
  }
}

template <class T, class Index, bool kTurned>
__device__ __forceinline__ auto sums_of_warp(const Product& product, const Tile& tile, Index first_row, Index end_row) {
  const int warp = threadIdx.x / kWarpSize;
  const int warp_columns = product.gates_in_tile() ? kWarpRows / 2 : kWarpRows;
  return TileSums<T, kBlocks, 16, kWarpRows, Index, kTurned>(
      product, tile, first_row + warp / 2 * kWarpRows, end_row,
      (static_cast<Index>(tile.column_tile) * 2 + warp % 2) * warp_columns);
}

// The ring of stages, which a Loader keeps full. Its load(stage) has no branch, so that it mingles with the products,
// and reads nothing once there are no more steps; advance() moves it on.
template <class Loader>
class Steps {
 public:
  __device__ __forceinline__ Steps(Loader& loader, const char* stages) : loader_(loader), stages_(stages) {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      loader_.load(shared_address(stages_) + stage * kStageBytes);
      loader_.advance();
    }
  }

  template <class T, bool kExact, bool kTurned>
  __device__ __forceinline__ void add_to(WarpSums& sums, int steps) {
    const int warp = threadIdx.x / kWarpSize;
    wait_for_copies<kStages - 1>();
    __syncthreads();
    // Each half of a step is read from shared memory while the half before it is multiplied.
    [[maybe_unused]] Fragments<T, kTurned> halves[2];
    if constexpr (!kExact) halves[0].load(shared_address(stages_) + offset_, 0);
#pragma unroll 1
    do {
      const uint32_t stage = shared_address(stages_) + offset_;
      if constexpr (kExact) {
        multiply_exactly(sums, stages_ + offset_ + warp / 2 * kWarpRows * kStepBytes,
                         stages_ + offset_ + kOperandBytes + warp % 2 * kWarpRows * kStepBytes);
      } else {
        halves[1].load(stage, 1);
        halves[0].add_to(sums);
      }
      wait_for_copies<kStages - 2>();
      __syncthreads();
      offset_ = offset_ == (kStages - 1) * kStageBytes ? 0 : offset_ + kStageBytes;
      if constexpr (!kExact) halves[0].load(shared_address(stages_) + offset_, 0);
      loader_.load(stage);
      if constexpr (!kExact) halves[1].add_to(sums);
      loader_.advance();
    } while (--steps > 0);
  }

 private:
  Loader& loader_;
  const char* stages_;
  int offset_ = 0;
};

}  // namespace headrace::cuda::sm80

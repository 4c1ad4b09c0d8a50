// Rounds keys and values to fp8, a tile at a time, and lays them out as wgmma reads them. Bound by memory.
//
// Keys lose their mean first. That moves all of a query's scores alike, so any estimate is right that all tiles share;
// and trained models' keys have channels whose mean is far larger than their spread.
#pragma once

#include "backends/cuda/attention/problem.h"
#include "backends/cuda/fp8/units.cuh"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {

// The keys in a tile, and the padded size of a head.
constexpr int kFp8TileSide = 128;
constexpr int kFp8TileBytes = kFp8TileSide * kFp8TileSide;

// Each is [batch, heads, tiles]. What pads a tile is zero.
struct Fp8Tiles {
  Fp8* keys;      // A row for each key.
  Fp8* values;    // A row for each channel, in the order of key_at_depth.
  float2* units;  // Of the keys and of the values.
};

// The scores that a thread gets from the first product are for other keys than the depths that it must give the second.
__device__ constexpr int key_at_depth(int depth) {
  return depth / 16 * 16 + depth % 4 / 2 * 8 + depth % 16 / 4 * 2 + depth % 2;
}

// A block for each tile of keys, and another for each tile of values.
template <class T>
class TileRounder {
  static constexpr int kLanes = kVectorLanes<T>;
  static constexpr int kSideVectors = kFp8TileSide / kLanes;
  static constexpr int kRowsAtOnce = kTeamBlockThreads / kSideVectors;
  static constexpr int kVectors = kFp8TileSide / kRowsAtOnce;

 public:
  __device__ __forceinline__ TileRounder(const AttentionProblem& problem, uint32_t tile)
      : problem_(problem), tile_(tile) {
    const auto tiles = static_cast<uint32_t>(ceil_div(problem.keys, kFp8TileSide));
    const auto heads = static_cast<uint32_t>(problem.heads);
    first_key_ = tile % tiles * kFp8TileSide;
    head_ = tile / tiles % heads;
    batch_ = tile / tiles / heads;
  }

  __device__ __forceinline__ void round_keys(const Fp8Tiles& to) const {
    const int row = threadIdx.x / kSideVectors, channel = threadIdx.x % kSideVectors * kLanes;
    Vector<T> packed[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) packed[i] = load(problem_.key, first_key_ + i * kRowsAtOnce + row, channel);
    float means[kLanes];
    estimate_means(row, channel, means);
    const auto centre = [&](int i, float(&values)[kLanes]) {
      packed[i].unpack(values);
      const bool exists = first_key_ + i * kRowsAtOnce + row < problem_.keys;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = exists ? values[lane] - means[lane] : 0;
    };
    Peak peak;
    float values[kLanes];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      centre(i, values);
      for (const float value : values) peak.include(value);
    }
    const float inverse = inverse_of_unit(share_unit(peak, to.units[tile_].x));
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      centre(i, values);
      store_fp8(to.keys + int64_t{tile_} * kFp8TileBytes + (i * kRowsAtOnce + row) * kFp8TileSide + channel, values,
                inverse);
    }
  }

  // A thread turns a square of 8 depths and 8 channels. A warp reads and writes runs of 64 bytes.
  __device__ __forceinline__ void round_values(const Fp8Tiles& to) const {
    static_assert(kVectors == kLanes);
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int depth = (warp % 2 * 8 + lane / 4) * kVectors, channel = (warp / 2 * 4 + lane % 4) * kLanes;
    Vector<T> packed[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) packed[i] = load(problem_.value, first_key_ + key_at_depth(depth + i), channel);
    Peak peak;
#pragma unroll
    for (const Vector<T>& vector : packed) peak.include(vector);
    const float inverse = inverse_of_unit(share_unit(peak, to.units[tile_].y));
#pragma unroll
    for (int row = 0; row < kLanes; ++row) {
      float values[kVectors];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const float2 pair = unpack_pair<T>(packed[i].words[row / 2]);
        values[i] = row % 2 == 0 ? pair.x : pair.y;
      }
      store_fp8(to.values + int64_t{tile_} * kFp8TileBytes + (channel + row) * kFp8TileSide + depth, values, inverse);
    }
  }

 private:
  __device__ __forceinline__ Vector<T> load(const HeadTensor& tensor, int64_t key, int channel) const {
    if (key >= problem_.keys || channel >= problem_.head_size) return {};
    return Vector<T>::load(static_cast<const T*>(tensor.data) + batch_ * tensor.batch_stride +
                           key * tensor.token_stride + head_ * tensor.head_stride + channel);
  }

  // From keys that are spread over the sequence by the golden ratio, which no width of a picture falls in step with.
  __device__ __forceinline__ void estimate_means(int row, int channel, float (&means)[kLanes]) const {
    constexpr int kSamplesInThread = 4;
    constexpr uint32_t kGoldenStep = 0x9e3779b9U;
    __shared__ float sums[kRowsAtOnce][kFp8TileSide];
    __shared__ float totals[kFp8TileSide];
    float own[kLanes] = {};
#pragma unroll
    for (int i = 0; i < kSamplesInThread; ++i) {
      float values[kLanes];
      const uint32_t key = __umulhi((i * kRowsAtOnce + row) * kGoldenStep, static_cast<uint32_t>(problem_.keys));
      load(problem_.key, key, channel).unpack(values);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) own[lane] += values[lane];
    }
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) sums[row][lane * kSideVectors + channel / kLanes] = own[lane];
    __syncthreads();
    if (threadIdx.x < kFp8TileSide) {
      float total = 0;
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) total += sums[i][threadIdx.x];
      totals[threadIdx.x] = total;
    }
    __syncthreads();
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      means[lane] = totals[lane * kSideVectors + channel / kLanes] / (kSamplesInThread * kRowsAtOnce);
    }
  }

  // The whole block's, which is also stored.
  __device__ __forceinline__ static float share_unit(Peak peak, float& stored) {
    const float unit = Team(kTeamBlockThreads).reduce(peak, [](Peak a, Peak b) { return a | b; }).unit();
    if (threadIdx.x == 0) stored = unit;
    return unit;
  }

  const AttentionProblem& problem_;
  uint32_t tile_, first_key_, head_, batch_;
};

template <class T>
__global__ void __launch_bounds__(kTeamBlockThreads, 2)
    round_tiles(const __grid_constant__ AttentionProblem problem, Fp8Tiles to) {
  const TileRounder<T> rounder(problem, blockIdx.x / 2);
  begin_kernel();
  blockIdx.x % 2 == 0 ? rounder.round_keys(to) : rounder.round_values(to);
}

}  // namespace headrace::cuda

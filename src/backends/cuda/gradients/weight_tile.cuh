// What the kernels of a weight gradient share: which job a block takes, and how its sums reach memory.
#pragma once

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/gradients/weight_problem.h"
#include "backends/cuda/launch.cuh"

namespace headrace::cuda {

// An operand's tile in shared memory is panels of this many channels: a swizzled row of 128 bytes for each pixel.
constexpr int kPanelChannels = 64;
constexpr int kPanelRowBytes = 2 * kPanelChannels;

__device__ __forceinline__ uint32_t panel_offset(int pixel, int vector) {
  return pixel * kPanelRowBytes + (vector ^ (pixel % 8)) * kVectorBytes;
}

// The `a` of mma_16x8x16: 16 channels, from vector `vector` of a panel's rows on, by 16 pixels.
__device__ __forceinline__ void load_channels_by_pixels(uint32_t (&a)[4], uint32_t first_row, int vector) {
  const int lane = threadIdx.x % kWarpSize;
  load_matrices_transposed(a, first_row + panel_offset(lane / 16 * 8 + lane % 8, vector + lane / 8 % 2));
}

struct WeightJob {
  int64_t first_out, first_in;
  int first_step, steps;
  int slot;  // Its tile of the partial sums, or negative if it has the whole depth.

  // Neighbouring jobs lie side by side in the result and have the same steps, so they share their operands in L2.
  __device__ __forceinline__ WeightJob(const WeightSchedule& schedule, unsigned index)
      : first_step(0), steps(schedule.steps), slot(static_cast<int>(index) - schedule.whole_tiles) {
    if (slot >= 0) {
      const unsigned split = static_cast<unsigned>(slot) / schedule.split_tiles;
      const unsigned least = static_cast<unsigned>(steps) / schedule.splits;
      const unsigned longer = steps - least * schedule.splits;
      index -= split * schedule.split_tiles;
      first_step = split * least + min(split, longer);
      steps = least + (split < longer);
    }
    first_out = int64_t{index / schedule.in_tiles} * schedule.tile.outs;
    first_in = int64_t{index % schedule.in_tiles} * schedule.tile.ins;
  }

  // How much of the tile lies inside the result.
  __device__ __forceinline__ int rows(const WeightProblem& problem) const {
    return min(problem.outs - first_out, int64_t{problem.schedule.tile.outs});
  }
  __device__ __forceinline__ int columns(const WeightProblem& problem) const {
    return min(problem.ins - first_in, int64_t{problem.schedule.tile.ins}) * problem.schedule.tile.taps;
  }
  __device__ __forceinline__ int64_t result_offset(const WeightProblem& problem) const {
    return first_out * problem.result_stride + first_in * problem.schedule.tile.taps;
  }
};

// The patches of dy that a 3x3 convolution's steps take, in row-major order through all images.
struct PatchCursor {
  int x, y, image;

  __device__ __forceinline__ PatchCursor(const WeightProblem& problem, unsigned step) {
    const auto across = static_cast<unsigned>(ceil_div(problem.width.output, kPatchSide));
    const auto down = static_cast<unsigned>(ceil_div(problem.height.output, kPatchSide));
    x = step % across * kPatchSide;
    y = step / across % down * kPatchSide;
    image = step / across / down;
  }

  __device__ __forceinline__ void advance(const WeightProblem& problem) {
    if ((x += kPatchSide) < problem.width.output) return;
    x = 0;
    if ((y += kPatchSide) < problem.height.output) return;
    y = 0;
    ++image;
  }
};

using Quad = Vector<float, 4>;

// Rounds four neighbouring sums to T and stores them, or without aligned quads the first `count`.
template <class T>
__device__ __forceinline__ void store_quad(const WeightProblem& problem, int64_t offset, int count, Quad sums) {
  const auto rounded = Vector<T, 4>::pack(sums.words);
  rounded.unpack(sums.words);
  float* wide = static_cast<float*>(problem.result) + offset;
  T* narrow = static_cast<T*>(problem.result) + offset;
  if (problem.has_quads) return problem.float32_result ? sums.store(wide) : rounded.store(narrow);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (i >= count) break;
    if (problem.float32_result) {
      wide[i] = sums.words[i];
    } else {
      narrow[i] = from_float<T>(sums.words[i]);
    }
  }
}

// A warp's way from the tensor cores' layout to runs of the result: eight rows of kIns channels at a time, through
// shared memory.
template <class T, int kIns, int kTaps>
class StripWriter {
  static constexpr int kRows = 8;
  static constexpr int kColumns = kIns * kTaps;
  // Eight more than a multiple of 16, with which no banks conflict.
  static constexpr int kPitch = kColumns / 16 * 16 + 8;

 public:
  static constexpr int kBytes = kRows * kPitch * sizeof(float);

  __device__ __forceinline__ StripWriter(const WeightProblem& problem, const WeightJob& job, char* own_shared)
      : problem_(problem),
        strip_(reinterpret_cast<float*>(own_shared)),
        partials_(job.slot < 0 ? nullptr : problem.partials + int64_t{job.slot} * problem.schedule.tile.elements()),
        result_offset_(job.result_offset(problem)),
        rows_(job.rows(problem)),
        columns_(job.columns(problem)) {}

  // `row` and `in` count within the tile. sum(eight, second, tap) is this thread's first or second sum of that set of
  // eight channels, counted from `in`.
  template <class Sum>
  __device__ __forceinline__ void write(int row, int in, Sum sum) const {
    if (row >= rows_ || in * kTaps >= columns_) return;
    const int lane = threadIdx.x % kWarpSize;
    float* mine = strip_ + lane / 4 * kPitch + lane % 4 * 2 * kTaps;
    __syncwarp();
#pragma unroll
    for (int eight = 0; eight < kIns / 8; ++eight) {
#pragma unroll
      for (int i = 0; i < 2 * kTaps; i += 2) {
        *reinterpret_cast<float2*>(mine + eight * 8 * kTaps + i) = {sum(eight, i / kTaps, i % kTaps),
                                                                    sum(eight, (i + 1) / kTaps, (i + 1) % kTaps)};
      }
    }
    __syncwarp();
    flush(row, in * kTaps);
  }

 private:
  __device__ __forceinline__ void flush(int first_row, int first_column) const {
    constexpr int kRowQuads = kColumns / 4;
    constexpr int kRounds = ceil_div(kRows * kRowQuads, kWarpSize);
    const auto for_each_quad = [&]<int kUnroll>(auto store) {
#pragma unroll kUnroll
      for (int round = 0; round < kRounds; ++round) {
        const unsigned index = round * kWarpSize + threadIdx.x % kWarpSize;
        const int row = index / kRowQuads, column = index % kRowQuads * 4;
        if (row >= min(kRows, rows_ - first_row) || first_column + column >= columns_) continue;
        store(first_row + row, first_column + column, Quad::load(strip_ + row * kPitch + column));
      }
    };
    if (partials_ == nullptr && !(problem_.has_quads && problem_.float32_result)) {
      return for_each_quad.template operator()<1>([&](int row, int column, const Quad& sums) {
        store_quad<T>(problem_, result_offset_ + row * problem_.result_stride + column, columns_ - column, sums);
      });
    }
    const bool rounds = partials_ == nullptr;
    float* to = rounds ? static_cast<float*>(problem_.result) + result_offset_ : partials_;
    const int64_t stride = rounds ? problem_.result_stride : problem_.schedule.tile.columns();
    for_each_quad.template operator()<kRounds>([&](int row, int column, Quad sums) {
      if (rounds) Vector<T, 4>::pack(sums.words).unpack(sums.words);
      sums.store(to + row * stride + column);
    });
  }

  const WeightProblem& problem_;
  float* strip_;
  float* partials_;
  int64_t result_offset_;
  int rows_, columns_;
};

}  // namespace headrace::cuda

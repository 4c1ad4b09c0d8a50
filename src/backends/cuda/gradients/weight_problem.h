// A WeightGradient as its kernels receive it: a product whose rows are output channels, whose columns are input
// channels with their taps, and whose depth runs over the pixels of dy.
#pragma once

#include <cuda_runtime_api.h>

#include <array>

#include "backends/cuda/products/product.h"

namespace headrace::cuda {

// A step of a 3x3 convolution takes a square patch of dy, and the pixels of x that its windows cover.
constexpr int kPatchSide = 8;
constexpr int kWindowSide = 3;
constexpr int kWindowTaps = kWindowSide * kWindowSide;

// A tile has every tap of its input channels, so that its rows are runs of the result.
struct WeightTile {
  int outs = 0, ins = 0, taps = 1;
  int step_pixels = kPatchSide * kPatchSide;
  bool alternates = false;  // Two warpgroups take whole tiles in turn.

  constexpr int columns() const { return ins * taps; }
  constexpr int elements() const { return outs * columns(); }
  bool operator==(const WeightTile&) const = default;
};

inline constexpr std::array kSm90WeightTiles{WeightTile{.outs = 64, .ins = 32, .taps = kWindowTaps, .alternates = true},
                                             WeightTile{.outs = 64, .ins = 64, .alternates = true},
                                             WeightTile{.outs = 128, .ins = 128, .alternates = true},
                                             WeightTile{.outs = 128, .ins = 192}, WeightTile{.outs = 128, .ins = 256}};
inline constexpr std::array kSm80WeightTiles{WeightTile{.outs = 64, .ins = 32, .taps = kWindowTaps},
                                             WeightTile{.outs = 128, .ins = 128, .step_pixels = 32}};

// The first `whole_tiles` are one job each. The rest would not fill the GPU, so each is `splits` jobs that share its
// steps and leave their sums in scratch.
struct WeightSchedule {
  WeightTile tile;
  int in_tiles = 1, whole_tiles = 1, split_tiles = 0;
  int steps = 1, splits = 1;

  constexpr int split_jobs() const { return split_tiles * splits; }
  constexpr int jobs() const { return whole_tiles + split_jobs(); }
};

struct WeightProblem {
  DType dtype = DType::kFloat16;
  bool float32_result = false;
  bool has_quads = false;  // The result's rows are whole, aligned sets of four elements.
  int64_t outs = 1, ins = 1, images = 1;
  WindowAxis height, width;  // With one tap, all pixels are one line.
  // x and dy have aligned rows, which zeros pad to whole vectors.
  PixelStrides x_strides, dy_strides;
  int64_t result_stride = 0;
  WeightSchedule schedule;

  const void* x = nullptr;
  const void* dy = nullptr;
  void* result = nullptr;
  float* partials = nullptr;  // [splits, split_tiles, tile.outs, tile.columns()]

  constexpr int64_t taps() const { return height.taps * width.taps; }
};

WeightSchedule choose_weight_schedule(const WeightProblem& problem, bool on_sm90, int sm_count);

void launch_weight_gradient_sm90(const WeightProblem& problem, int sm_count, cudaStream_t stream);
void launch_weight_gradient_sm80(const WeightProblem& problem, cudaStream_t stream);
// Adds the sums of the split tiles.
void launch_weight_finish(const WeightProblem& problem, cudaStream_t stream);

}  // namespace headrace::cuda

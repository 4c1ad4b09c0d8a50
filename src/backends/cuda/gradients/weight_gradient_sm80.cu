// A weight gradient on any GPU from sm_80 on: a block for each job, cp.async three steps deep, and mma.sync.
//
// Operands are 16-bit and are turned as ldmatrix reads them; sums are float32. A 3x3 convolution loads each patch of x
// once for all nine taps. Either tile does at least 64 FLOPs for each byte that it loads, so it is bound by
// arithmetic, or at few pixels by writing its result.
#include "backends/cuda/gradients/weight_tile.cuh"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kStages = 3;
constexpr int kLanes = 8;  // Of a vector.
constexpr int kPanelVectors = kPanelChannels / kLanes;
constexpr int kPixelsAtOnce = kThreads / kPanelVectors;
constexpr int kMmaPixels = 16;
constexpr int kBlocks = kPanelChannels / 16;  // A warp has a panel's output channels.

// The loads, the products and the stores of a tile with one tap. Each warp has one panel of dy and one of x.
template <class T>
class PointwiseTile {
  static constexpr int kStepPixels = kSm80WeightTiles[1].step_pixels;
  static constexpr int kPanelBytes = kStepPixels * kPanelRowBytes;
  static_assert(kSm80WeightTiles[1].outs == 2 * kPanelChannels && kSm80WeightTiles[1].ins == 2 * kPanelChannels);

 public:
  static constexpr int kStageBytes = 4 * kPanelBytes;
  using Writer = StripWriter<T, kPanelChannels, 1>;

  __device__ __forceinline__ PointwiseTile(const WeightProblem& problem, const WeightJob& job) : problem_(problem) {
    const int channel = threadIdx.x % kPanelVectors * kLanes;
    const int64_t pixel = int64_t{job.first_step} * kStepPixels + threadIdx.x / kPanelVectors;
    pixels_left_ = problem.width.output - pixel;
    outs_left_ = job.rows(problem) - channel;
    ins_left_ = job.columns(problem) - channel;
    dy_ = static_cast<const T*>(problem.dy) + pixel * problem.dy_strides.x + job.first_out + channel;
    x_ = static_cast<const T*>(problem.x) + pixel * problem.x_strides.x + job.first_in + channel;
  }

  __device__ __forceinline__ void load_next(uint32_t stage, bool wanted) {
    uint32_t to = stage + panel_offset(threadIdx.x / kPanelVectors, threadIdx.x % kPanelVectors);
#pragma unroll
    for (int pixel = 0; pixel < kStepPixels; pixel += kPixelsAtOnce) {
      const bool inside = wanted & (pixels_left_ > 0);
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        const int channel = panel * kPanelChannels;
        copy_async(to + panel * kPanelBytes, dy_ + channel, inside & (channel < outs_left_));
        copy_async(to + (2 + panel) * kPanelBytes, x_ + channel, inside & (channel < ins_left_));
      }
      to += kPixelsAtOnce * kPanelRowBytes;
      pixels_left_ -= kPixelsAtOnce;
      dy_ += kPixelsAtOnce * problem_.dy_strides.x;
      x_ += kPixelsAtOnce * problem_.x_strides.x;
    }
  }

  template <class Work>
  __device__ __forceinline__ void multiply(uint32_t stage, Work meanwhile) {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int pixel = 0; pixel < kStepPixels; pixel += kMmaPixels) {
      const uint32_t rows = stage + pixel * kPanelRowBytes;
      uint32_t outs[kBlocks][4], ins[kBlocks][4];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        load_channels_by_pixels(outs[i], rows + warp / 2 * kPanelBytes, 2 * i);
        load_matrices_transposed(ins[i],
                                 rows + (2 + warp % 2) * kPanelBytes + panel_offset(lane % 16, 2 * i + lane / 16));
      }
#pragma unroll
      for (int j = 0; j < kPanelVectors; ++j) {
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          mma_16x8x16<T>(sums_[i][j], outs[i], ins[j / 2][j % 2 * 2], ins[j / 2][j % 2 * 2 + 1]);
        }
      }
      if (pixel == 0) meanwhile();
    }
  }

  __device__ __forceinline__ void store(const Writer& writer) const {
    const int warp = threadIdx.x / kWarpSize;
#pragma unroll
    for (int half = 0; half < 2 * kBlocks; ++half) {
      writer.write(warp / 2 * kPanelChannels + 8 * half, warp % 2 * kPanelChannels,
                   [&](int eight, int second, int) { return sums_[half / 2][eight][half % 2 * 2 + second]; });
    }
  }

 private:
  const WeightProblem& problem_;
  const T *x_, *dy_;
  int64_t pixels_left_;
  int outs_left_, ins_left_;
  float sums_[kBlocks][kPanelVectors][4] = {};
};

// The same for a 3x3 convolution. Each warp has all taps of one vector of x's channels, which lie in a plane of their
// own.
template <class T, int kStride>
class WindowTile {
  static constexpr int kPlanes = kThreads / kWarpSize;
  static constexpr int kPanelBytes = kPatchSide * kPatchSide * kPanelRowBytes;
  static constexpr int kHaloSide = (kPatchSide - 1) * kStride + kWindowSide;
  // Planes start two vectors apart in the banks, so that the copies of two pixels cover them all.
  static constexpr int kPlaneBytes = (round_up(kHaloSide * kHaloSide - 2, 8) + 2) * kVectorBytes;
  static_assert(kSm80WeightTiles[0].outs == kPanelChannels && kSm80WeightTiles[0].ins == kPlanes * kLanes);

 public:
  static constexpr int kStageBytes = kPanelBytes + kPlanes * kPlaneBytes;
  using Writer = StripWriter<T, kLanes, kWindowTaps>;

  __device__ __forceinline__ WindowTile(const WeightProblem& problem, const WeightJob& job)
      : problem_(problem), at_(problem, job.first_step) {
    const int64_t out = job.first_out + threadIdx.x % kPanelVectors * kLanes;
    const int64_t in = job.first_in + threadIdx.x % kPlanes * kLanes;
    dy_ = static_cast<const T*>(problem.dy) + out;
    x_ = static_cast<const T*>(problem.x) + in;
    dy_width_ = out < problem.outs ? problem.width.output : 0;
    x_width_ = in < problem.ins ? problem.width.input : 0;
  }

  __device__ __forceinline__ void load_next(uint32_t stage, bool wanted) {
    const int first_pixel = threadIdx.x / kPanelVectors;
    const int dy_x = at_.x + first_pixel % kPatchSide, dy_y = at_.y + first_pixel / kPatchSide;
    const T* dy = dy_ + problem_.dy_strides.offset({at_.image, dy_y, dy_x});
#pragma unroll
    for (int line = 0; line < kPatchSide; line += kPixelsAtOnce / kPatchSide) {
      copy_async(stage + line * kPatchSide * kPanelRowBytes + panel_offset(first_pixel, threadIdx.x % kPanelVectors),
                 dy + line * problem_.dy_strides.y,
                 wanted & (dy_x < dy_width_) & (dy_y + line < static_cast<int>(problem_.height.output)));
    }

    // Threads take whole lines of the halo at a time, so that each keeps to one column.
    constexpr int kLinesAtOnce = kThreads / kPlanes / kHaloSide;
    const int pixel = threadIdx.x / kPlanes;
    const int x_x = at_.x * kStride - static_cast<int>(problem_.width.pad_before) + pixel % kHaloSide;
    const int x_y = at_.y * kStride - static_cast<int>(problem_.height.pad_before) + pixel / kHaloSide;
    const T* x = x_ + problem_.x_strides.offset({at_.image, x_y, x_x});
    const uint32_t to = stage + kPanelBytes + threadIdx.x % kPlanes * kPlaneBytes + pixel * kVectorBytes;
#pragma unroll
    for (int line = 0; line < kHaloSide; line += kLinesAtOnce) {
      const bool inside = wanted & (static_cast<unsigned>(x_x) < x_width_) &
                          (static_cast<unsigned>(x_y + line) < static_cast<unsigned>(problem_.height.input));
      if (pixel < min(kLinesAtOnce, kHaloSide - line) * kHaloSide) {
        copy_async(to + line * kHaloSide * kVectorBytes, x + line * problem_.x_strides.y, inside);
      }
    }
    at_.advance(problem_);
  }

  // An mma takes a line from each half of the patch. Its taps then want pairs of the halo's lines that the next lines'
  // taps want too, and in the same registers.
  template <class Work>
  __device__ __forceinline__ void multiply(uint32_t stage, Work meanwhile) {
    constexpr int kHalf = kPatchSide / 2;
    constexpr int kLineBytes = kPatchSide * kPanelRowBytes;
    constexpr int kPairs = (kHalf - 1) * kStride + kWindowSide;
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t plane = stage + kPanelBytes + threadIdx.x / kWarpSize * kPlaneBytes;
    uint32_t ins[kWindowSide][ceil_div(kPairs, 2)][4];
#pragma unroll
    for (int line = 0; line < kHalf; ++line) {
      uint32_t outs[kBlocks][4];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        load_channels_by_pixels(outs[i], stage + (line + lane / 16 * (kHalf - 1)) * kLineBytes, 2 * i);
      }
#pragma unroll
      for (int tap = 0; tap < kWindowTaps; ++tap) {
        const int tap_y = tap / kWindowSide, tap_x = tap % kWindowSide;
        const int pair = line * kStride + tap_y;
        uint32_t(&two_pairs)[4] = ins[tap_x][pair / 2];
        if (pair % 2 == 0 && (line == 0 || tap_y >= kWindowSide - kStride)) {
          const int y = min(pair + lane / 16, kPairs - 1) + lane / 8 % 2 * kHalf * kStride;
          load_matrices_transposed(two_pairs, plane + (y * kHaloSide + lane % 8 * kStride + tap_x) * kVectorBytes);
        }
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          mma_16x8x16<T>(sums_[i][tap], outs[i], two_pairs[pair % 2 * 2], two_pairs[pair % 2 * 2 + 1]);
        }
      }
      if (line == 0) meanwhile();
    }
  }

  __device__ __forceinline__ void store(const Writer& writer) const {
#pragma unroll
    for (int half = 0; half < 2 * kBlocks; ++half) {
      writer.write(8 * half, threadIdx.x / kWarpSize * kLanes,
                   [&](int, int second, int tap) { return sums_[half / 2][tap][half % 2 * 2 + second]; });
    }
  }

 private:
  const WeightProblem& problem_;
  PatchCursor at_;
  const T *x_, *dy_;
  int x_width_, dy_width_;  // Zero for a thread whose channels lie outside.
  float sums_[kBlocks][kWindowTaps][4] = {};
};

template <class Tile>
__global__ void __launch_bounds__(kThreads, 2) weight_gradient_sm80(const __grid_constant__ WeightProblem problem) {
  extern __shared__ __align__(128) char stages[];
  const WeightJob job(problem.schedule, blockIdx.x);
  Tile tile(problem, job);
  const auto stage_of = [&](unsigned step) { return shared_address(stages) + step % kStages * Tile::kStageBytes; };
  const auto load = [&](int step) {
    tile.load_next(stage_of(step), step < job.steps);
    commit_copies();
  };
  begin_kernel();
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) load(step);
#pragma unroll 1
  for (int step = 0; step < job.steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    // With no branch around the loads, their addresses are worked out beside the first products.
    tile.multiply(stage_of(step), [&] { load(step + kStages - 1); });
  }
  wait_for_copies<0>();
  __syncthreads();
  tile.store({problem, job, stages + threadIdx.x / kWarpSize * Tile::Writer::kBytes});
}

template <class Tile>
void launch_tiles(const WeightProblem& problem, cudaStream_t stream) {
  launch_kernel(weight_gradient_sm80<Tile>, problem.schedule.jobs(), kThreads, kStages * Tile::kStageBytes, stream,
                problem);
}

}  // namespace

void launch_weight_gradient_sm80(const WeightProblem& problem, cudaStream_t stream) {
  dispatch_half(problem.dtype, [&]<class T>(T) {
    if (problem.taps() == 1) return launch_tiles<PointwiseTile<T>>(problem, stream);
    if (problem.width.stride == 1) return launch_tiles<WindowTile<T, 1>>(problem, stream);
    launch_tiles<WindowTile<T, 2>>(problem, stream);
  });
}

}  // namespace headrace::cuda

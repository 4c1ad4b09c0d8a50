// A Product on any GPU from sm_80 on: 128x128 tiles, with windows gathered by cp.async three steps deep.
//
// Fuses bias, shift, and the residual or an activation with its gate (tile.cuh). 16-bit and TF32 operands go to
// mma.sync and true float32 to the FMA units, all with float32 sums. A tile does 64 FLOPs for each 16-bit byte that it
// loads, so it is bound by arithmetic wherever there are enough tiles. It takes 48 KB, so two blocks fit on any SM.
#include "backends/cuda/ampere.cuh"
#include "backends/cuda/products/multiply.h"
#include "backends/cuda/products/tile.cuh"

namespace headrace::cuda {
namespace {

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

// Each thread copies one vector of the step from every 32nd row of both operands, or every eighth of turned weights.
template <class T, bool kTurned>
class StepLoader {
 public:
  __device__ __forceinline__ StepLoader(const Product& product, const Tile& tile, int64_t slice, int64_t first_row,
                                        int64_t end_row)
      : product_(product), offset_(vector_offset(threadIdx.x / kRowVectors, threadIdx.x % kRowVectors)) {
    const Part& part = product.parts[tile.part];
    const int place = threadIdx.x / kRowVectors;
    const int band_column = place % 8 / 2 * 8 + place / 8 * 2 + place % 2;
    const int64_t depth = int64_t{tile.first_step} * kStepDepth + threadIdx.x % kRowVectors * kVectorLanes<T>;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      // Rows and columns past the edge repeat the last one, and are never stored.
      const Pixel pixel = product.pixel<uint64_t>(min(first_row + i * kBandColumns + place, end_row - 1));
      y_[i] = product.height.start(pixel.y) + part.first_tap_y;
      x_[i] = product.width.start(pixel.x) + part.first_tap_x;
      windows_[i] = static_cast<const T*>(product.x) + product.x_strides.offset({pixel.image, y_[i], x_[i]});
      const int64_t band = product.gates_in_tile()
                               ? (int64_t{tile.column_tile} * 2 + i / 2) * kBandColumns + i % 2 * (part.columns / 2)
                               : (int64_t{tile.column_tile} * kCopies + i) * kBandColumns;
      const int64_t column = slice * part.columns + min(band + band_column, part.columns - 1);
      weights_[i] = static_cast<const T*>(part.weight) + column * part.weight_stride + depth;
    }
    if constexpr (kTurned) {
      const int64_t column =
          int64_t{tile.column_tile} * kSm80Tile.columns + threadIdx.x % kTurnedRowVectors * kThreadColumns;
      const int64_t first_depth = int64_t{tile.first_step} * kStepDepth + threadIdx.x / kTurnedRowVectors;
      weights_[0] = static_cast<const T*>(part.weight) + first_depth * part.weight_stride +
                    min(column, part.columns - kThreadColumns);
      depth_left_ = product.channels - first_depth;
    }
    channel_ = depth % product.channels;
    tap_x_ = depth / product.channels;
    tap_y_ = tap_x_ / product.width.taps;
    tap_x_ %= product.width.taps;
    tap_frame_ = tap_y_ / static_cast<int>(product.height.taps);
    tap_y_ %= static_cast<int>(product.height.taps);
    enter_tap();
  }

  // Has no branch, so that it mingles with the products. Where the step is not `wanted`, it reads nothing.
  __device__ __forceinline__ void load(uint32_t stage, bool wanted) {
    const unsigned inside = wanted ? inside_ : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t to = stage + offset_ + i * kBandColumns * kStepBytes;
      copy_async(to, windows_[i] + tap_offset_ + channel_, (inside >> i & 1) != 0);
      if constexpr (kTurned) {
        copy_async(stage + kOperandBytes + i * kTurnedRowsAtOnce * kTurnedRowBytes +
                       turned_offset(threadIdx.x / kTurnedRowVectors, threadIdx.x % kTurnedRowVectors),
                   weights_[0], wanted && depth_left_ > 0);
        weights_[0] += kTurnedRowsAtOnce * product_.parts[0].weight_stride;
        depth_left_ -= kTurnedRowsAtOnce;
      } else {
        copy_async(to + kOperandBytes, weights_[i], wanted && tap_frame_ < product_.frame_taps);
        weights_[i] += kStepDepth;
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void advance() {
    channel_ += kStepDepth;
    if (channel_ < product_.channels) return;
    for (; channel_ >= product_.channels; channel_ -= product_.channels) {
      if (++tap_x_ < product_.width.taps) continue;
      tap_x_ = 0;
      if (++tap_y_ < product_.height.taps) continue;
      tap_y_ = 0;
      ++tap_frame_;
    }
    enter_tap();
  }

 private:
  static constexpr int kCopies = kTileRows / kBandColumns;
  static constexpr int kStepDepth = kStepBytes / sizeof(T);

  __device__ __forceinline__ void enter_tap() {
    const Pixel tap{tap_frame_, tap_y_ * product_.height.dilation, tap_x_ * product_.width.dilation};
    tap_offset_ = product_.x_strides.offset(tap);
    inside_ = 0;
    if (tap_frame_ >= product_.frame_taps) return;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (product_.height.holds(y_[i] + tap.y) && product_.width.holds(x_[i] + tap.x)) inside_ |= 1U << i;
    }
  }

  const Product& product_;
  uint32_t offset_;
  const T* windows_[kCopies];
  const T* weights_[kCopies];
  int64_t y_[kCopies], x_[kCopies];
  int64_t channel_, tap_offset_, depth_left_;
  int tap_frame_, tap_y_, tap_x_;
  unsigned inside_;  // A bit for each row whose current tap lies in the image.
};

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

template <class T, bool kExact, bool kTurned = false>
__global__ void __launch_bounds__(kThreads, 2) multiply_sm80(const __grid_constant__ Product product) {
  extern __shared__ __align__(128) char stages[];
  const unsigned slice_blocks = product.tiling.tiles() * product.tiling.splits;
  const int64_t slice = blockIdx.x / slice_blocks;
  const Tile tile = locate_tile(product, blockIdx.x % slice_blocks);
  const int64_t slice_rows = product.rows / product.slices;
  const int64_t first_row = slice * slice_rows + int64_t{tile.row_tile} * kTileRows;
  const int64_t end_row = (slice + 1) * slice_rows;
  StepLoader<T, kTurned> loader(product, tile, slice, first_row, end_row);
  begin_kernel();

  const int steps = tile.end_step - tile.first_step;
#pragma unroll 1
  for (int step = 0; step < kStages; ++step) {
    loader.load(shared_address(stages) + step * kStageBytes, step < steps);
    loader.advance();
  }

  const int warp_row = threadIdx.x / kWarpSize / 2;
  const int warp_column = threadIdx.x / kWarpSize % 2;
  const int warp_columns = product.gates_in_tile() ? kWarpRows / 2 : kWarpRows;
  TileSums<T, kBlocks, 16, kWarpRows, uint64_t, kTurned> sums(
      product, tile, first_row + warp_row * kWarpRows, end_row,
      (int64_t{tile.column_tile} * 2 + warp_column) * warp_columns);
  sums.start();
  wait_for_copies<kStages - 1>();
  __syncthreads();
  // Each half of a step is read from shared memory while the half before it is multiplied.
  [[maybe_unused]] Fragments<T, kTurned> halves[2];
  if constexpr (!kExact) halves[0].load(shared_address(stages), 0);
  int offset = 0;
#pragma unroll 1
  for (int steps_left = steps; steps_left > 0; --steps_left) {
    const uint32_t stage = shared_address(stages) + offset;
    if constexpr (kExact) {
      multiply_exactly(sums.values, stages + offset + warp_row * kWarpRows * kStepBytes,
                       stages + offset + kOperandBytes + warp_column * kWarpRows * kStepBytes);
    } else {
      halves[1].load(stage, 1);
      halves[0].add_to(sums.values);
    }
    wait_for_copies<kStages - 2>();
    __syncthreads();
    offset = offset == (kStages - 1) * kStageBytes ? 0 : offset + kStageBytes;
    if constexpr (!kExact) halves[0].load(shared_address(stages) + offset, 0);
    loader.load(stage, steps_left > kStages);
    if constexpr (!kExact) halves[1].add_to(sums.values);
    loader.advance();
  }
  wait_for_copies<0>();
  sums.store();
}

}  // namespace

void launch_multiply_sm80(const Product& product, cudaStream_t stream) {
  const auto kernel = dispatch_float(product.dtype, [&]<class T>(T) {
    if constexpr (SixteenBitFloat<T>) {
      return product.turned_weights ? multiply_sm80<T, false, true> : multiply_sm80<T, false>;
    } else {
      return product.is_exact() ? multiply_sm80<T, true> : multiply_sm80<T, false>;
    }
  });
  const int64_t blocks = product.slices * product.tiling.tiles() * product.tiling.splits;
  launch_kernel(kernel, blocks, kThreads, kStages * kStageBytes, stream, product);
}

}  // namespace headrace::cuda

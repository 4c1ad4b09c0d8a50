// A Product on any GPU from sm_80 on: 128x128 tiles, with windows gathered by cp.async three steps deep.
//
// Fuses bias, shift, and the residual or an activation with its gate (tile.cuh). 16-bit and TF32 operands go to
// mma.sync and true float32 to the FMA units, all with float32 sums. A tile does 64 FLOPs for each 16-bit byte that it
// loads, so it is bound by arithmetic wherever there are enough tiles. It takes 48 KB, so two blocks fit on any SM.
#include "backends/cuda/products/sm80_steps.cuh"

namespace headrace::cuda {
namespace {

using namespace sm80;

// Each thread copies one vector of the step from every 32nd row of both operands, or every eighth of turned weights.
// Past the edge it writes zeros: repeating the last row there would have all blocks queue for one line of L2.
template <class T, bool kTurned>
class StepLoader {
 public:
  __device__ __forceinline__ StepLoader(const Product& product, const Tile& tile, int64_t slice, int64_t first_row,
                                        int64_t end_row)
      : product_(product),
        offset_(vector_offset(row_in_band(), threadIdx.x % kRowVectors)),
        steps_left_(tile.end_step - tile.first_step) {
    const Part& part = product.parts[tile.part];
    const int64_t depth = int64_t{tile.first_step} * kStepDepth + threadIdx.x % kRowVectors * kVectorLanes<T>;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int64_t row = first_row + i * kBandColumns + row_in_band();
      const Pixel pixel = product.pixel<uint64_t>(min(row, end_row - 1));
      y_[i] = product.height.start(pixel.y) + part.first_tap_y;
      x_[i] = product.width.start(pixel.x) + part.first_tap_x;
      windows_[i] = static_cast<const T*>(product.x) + product.x_strides.offset({pixel.image, y_[i], x_[i]});
      const int64_t column = column_to_copy(product, tile, i);
      weights_[i] = static_cast<const T*>(part.weight) + (slice * part.columns + column) * part.weight_stride + depth;
      exists_ |= unsigned{row < end_row} << i | unsigned{column < part.columns} << (kCopies + i);
    }
    if constexpr (kTurned) {
      const int64_t column =
          int64_t{tile.column_tile} * kSm80Tile.columns + threadIdx.x % kTurnedRowVectors * kThreadColumns;
      const int64_t first_depth = int64_t{tile.first_step} * kStepDepth + threadIdx.x / kTurnedRowVectors;
      weights_[0] = static_cast<const T*>(part.weight) + first_depth * part.weight_stride + column;
      depth_left_ = column < part.columns ? product.channels - first_depth : 0;
    }
    channel_ = depth % product.channels;
    tap_x_ = depth / product.channels;
    tap_y_ = tap_x_ / product.width.taps;
    tap_x_ %= product.width.taps;
    tap_frame_ = tap_y_ / static_cast<int>(product.height.taps);
    tap_y_ %= static_cast<int>(product.height.taps);
    enter_tap();
  }

  __device__ __forceinline__ void load(uint32_t stage) {
    const unsigned inside = steps_left_ > 0 ? inside_ : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t to = stage + offset_ + i * kBandColumns * kStepBytes;
      copy_async(to, windows_[i] + tap_offset_ + channel_, (inside >> i & 1) != 0);
      if constexpr (kTurned) {
        copy_async(stage + kOperandBytes + i * kTurnedRowsAtOnce * kTurnedRowBytes +
                       turned_offset(threadIdx.x / kTurnedRowVectors, threadIdx.x % kTurnedRowVectors),
                   weights_[0], steps_left_ > 0 && depth_left_ > 0);
        weights_[0] += kTurnedRowsAtOnce * product_.parts[0].weight_stride;
        depth_left_ -= kTurnedRowsAtOnce;
      } else {
        copy_async(to + kOperandBytes, weights_[i], (inside >> (kCopies + i) & 1) != 0);
        weights_[i] += kStepDepth;
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void advance() {
    --steps_left_;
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
  static constexpr int kStepDepth = kStepBytes / sizeof(T);

  __device__ __forceinline__ void enter_tap() {
    const Pixel tap{tap_frame_, tap_y_ * product_.height.dilation, tap_x_ * product_.width.dilation};
    tap_offset_ = product_.x_strides.offset(tap);
    inside_ = tap_frame_ < product_.frame_taps ? exists_ : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (!product_.height.holds(y_[i] + tap.y) || !product_.width.holds(x_[i] + tap.x)) inside_ &= ~(1U << i);
    }
  }

  const Product& product_;
  uint32_t offset_;
  int steps_left_;
  const T* windows_[kCopies];
  const T* weights_[kCopies];
  int64_t y_[kCopies], x_[kCopies];
  int64_t channel_, tap_offset_, depth_left_;
  int tap_frame_, tap_y_, tap_x_;
  // A bit for each row and then for each column: those of the product, and those that the current tap has too.
  unsigned exists_ = 0, inside_;
};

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

  Steps steps(loader, stages);
  auto sums = sums_of_warp<T, uint64_t, kTurned>(product, tile, first_row, end_row);
  sums.start();
  steps.template add_to<T, kExact, kTurned>(sums.values, tile.end_step - tile.first_step);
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

// A Product of matrices on any GPU from sm_80 on, with the tiles, steps and epilogue of multiply_sm80.
//
// A tile of a UNet's Linear has as few as ten steps, which take no longer than starting a block and waiting for its
// first loads. So blocks are persistent, and load the first steps of their next tile during the last of this one.
#pragma once

#include <algorithm>

#include "backends/cuda/products/sm80_steps.cuh"

namespace headrace::cuda::sm80 {

constexpr int kBlocksOnSm = 2;

// Goes through all of a block's tiles. What lies past an edge is zero.
template <class T>
class MatrixLoader {
 public:
  __device__ __forceinline__ explicit MatrixLoader(const Product& product) : product_(product) { enter_tile(); }

  __device__ __forceinline__ void load(uint32_t stage) const {
    const unsigned inside = depth_ + first_depth() < static_cast<int>(product_.channels) ? exists_ : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const uint32_t to =
          stage + vector_offset(row_in_band(), threadIdx.x % kRowVectors) + i * kBandColumns * kStepBytes;
      copy_async(to, rows_[i] + depth_, (inside >> i & 1) != 0);
      copy_async(to + kOperandBytes, weights_[i] + depth_, (inside >> (kCopies + i) & 1) != 0);
    }
    commit_copies();
  }

  __device__ __forceinline__ void advance() {
    depth_ += kStepBytes / sizeof(T);
    if (depth_ < static_cast<int>(product_.channels)) return;
    index_ += gridDim.x;
    enter_tile();
  }

 private:
  __device__ __forceinline__ static int first_depth() { return threadIdx.x % kRowVectors * kVectorLanes<T>; }

  __device__ __forceinline__ void enter_tile() {
    depth_ = 0;
    exists_ = 0;
    if (index_ >= product_.tiling.tiles()) return;
    const Tile tile = locate_tile(product_, index_);
    const Part& part = product_.parts[tile.part];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = tile.row_tile * kTileRows + i * kBandColumns + row_in_band();
      const int64_t column = column_to_copy(product_, tile, i);
      rows_[i] = static_cast<const T*>(product_.x) + row * product_.x_strides.x + first_depth();
      weights_[i] = static_cast<const T*>(part.weight) + column * part.weight_stride + first_depth();
      exists_ |= unsigned{row < product_.rows} << i | unsigned{column < part.columns} << (kCopies + i);
    }
  }

  const Product& product_;
  unsigned index_ = blockIdx.x;
  int depth_;
  unsigned exists_;  // A bit for each row, and then for each column.
  const T* rows_[kCopies];
  const T* weights_[kCopies];
};

// The operands are T or Fp8.
template <class T, class Element>
__global__ void __launch_bounds__(kThreads, kBlocksOnSm) multiply_matrices(const __grid_constant__ Product product) {
  extern __shared__ __align__(128) char stages[];
  MatrixLoader<Element> loader(product);
  begin_kernel();
  Steps steps(loader, stages);
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < product.tiling.tiles(); index += gridDim.x) {
    const Tile tile = locate_tile(product, index);
    auto sums = sums_of_warp<T, uint32_t, false>(product, tile, tile.row_tile * kTileRows, product.rows);
    if constexpr (std::is_same_v<Element, T>) {
      sums.start();
      steps.template add_to<T, false, false>(sums.values, product.tiling.steps);
      sums.store();
    } else {
      sums.template start_scaled<true>();
      steps.template add_to<Element, false, false>(sums.values, product.tiling.steps);
      sums.template store_scaled<true>();
    }
  }
  wait_for_copies<0>();
}

template <class T, class Element>
void launch_matrices(const Product& product, int sm_count, cudaStream_t stream) {
  launch_kernel(multiply_matrices<T, Element>, std::min(product.tiling.tiles(), kBlocksOnSm * sm_count), kThreads,
                kStages * kStageBytes, stream, product);
}

}  // namespace headrace::cuda::sm80

// Ends a Product whose bare float32 sums lie in scratch: adds the splits of the depth in a fixed order, and fuses bias,
// shift, activation, gate, scale and residual, at any alignment. It reads 4 bytes for each split of each element,
// mostly from L2, and is bound by that.
#include <algorithm>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/finish.cuh"
#include "backends/cuda/products/multiply.h"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kFloatLanes = kVectorLanes<float>;

template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads) finish(const __grid_constant__ Product product) {
  const Part& part = product.parts[blockIdx.y];
  const uint64_t row_vectors = product.result_columns(part) / kLanes;
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t row = index / row_vectors;
  const Pixel pixel = product.pixel(row);
  begin_kernel();
  if (row >= product.rows) return;
  const float* partials = product.partials + row * product.partial_columns + part.first_partial_column;
  finish_columns<T, kLanes>(
      product, part, pixel, (index - row * row_vectors) * kLanes, [&](int64_t column, float(&sums)[kLanes]) {
        // Loads in batches, so that their latencies overlap.
        constexpr int kBatch = 4;
        for (int first = 0; first < product.tiling.splits; first += kBatch) {
          float addends[kBatch][kLanes] = {};
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            if (first + i >= product.tiling.splits) continue;
            load_floats(partials + (first + i) * product.rows * product.partial_columns + column, addends[i]);
          }
#pragma unroll
          for (int i = 0; i < kBatch * kLanes; ++i) sums[i % kLanes] += addends[i / kLanes][i % kLanes];
        }
      });
}

}  // namespace

void launch_finish(const Product& product, cudaStream_t stream) {
  const auto kernel = dispatch_float(product.dtype, [&](auto element) {
    using T = decltype(element);
    return product.has_vectors ? &finish<T, kFloatLanes> : &finish<T, 1>;
  });
  int64_t columns = 0;
  for (const Part& part : std::span(product.parts, product.part_count)) {
    columns = std::max(columns, product.result_columns(part));
  }
  const int64_t threads = product.rows * columns / (product.has_vectors ? kFloatLanes : 1);
  launch_kernel(kernel, dim3(ceil_div(threads, kThreads), product.part_count), kThreads, 0, stream, product);
}

}  // namespace headrace::cuda

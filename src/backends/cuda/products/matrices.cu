#include <limits>

#include "backends/cuda/products/matrices.cuh"
#include "backends/cuda/products/matrices.h"

namespace headrace::cuda {

bool suits_matrices(const Product& product) {
  constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max() / 2;
  const auto parts = std::span(product.parts, product.part_count);
  return size_bytes(product.dtype) == 2 && !product.turned_weights && product.tiling.splits == 1 &&
         product.is_of_matrices() && std::max(product.rows, product.channels) <= kMaxExtent &&
         std::all_of(parts.begin(), parts.end(), [](const Part& part) { return part.columns <= kMaxExtent; });
}

void launch_multiply_matrices(const Product& product, int sm_count, cudaStream_t stream) {
  dispatch_half(product.dtype, [&]<class T>(T) { sm80::launch_matrices<T, T>(product, sm_count, stream); });
}

}  // namespace headrace::cuda

#include "backends/cuda/products/multiply_sm90.cuh"

namespace headrace::cuda {

void launch_multiply_late_sm90(const Product& product, const TileShape& shape, bool paired, int sm_count,
                               cudaStream_t stream) {
  const auto launch = dispatch_half(product.dtype, []<class T>(T) { return &sm90::launch<T, sm90::Form::kLate>; });
  launch(product, shape, paired, sm_count, stream);
}

}  // namespace headrace::cuda

#include "backends/cuda/products/matrices.cuh"
#include "backends/cuda/products/matrices.h"

namespace headrace::cuda {

void launch_multiply_fp8_matrices(const Product& product, int sm_count, cudaStream_t stream) {
  dispatch_half(product.dtype, [&]<class T>(T) { sm80::launch_matrices<T, Fp8>(product, sm_count, stream); });
}

}  // namespace headrace::cuda

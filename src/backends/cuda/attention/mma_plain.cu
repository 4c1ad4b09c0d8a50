#include "backends/cuda/attention/mma_kernel.cuh"

namespace headrace::cuda {

AttentionVariants plain_mma_attention(DType dtype) {
  return dispatch_half(dtype, []<class T>(T) {
    static constexpr AttentionVariant kVariants[] = {
        mma_variant<Plain<MmaTiling<T, 40, 80, 2>, true>>(),
        mma_variant<Plain<MmaTiling<T, 64, 128, 2>, false>>(),
        mma_variant<Plain<MmaTiling<T, 128, 64, 2>, false>>(),
    };
    return AttentionVariants(kVariants);
  });
}

}  // namespace headrace::cuda

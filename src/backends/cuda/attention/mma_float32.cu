#include "backends/cuda/attention/mma_kernel.cuh"

namespace headrace::cuda {

AttentionVariants mma_attention_float32() {
  static constexpr AttentionVariant kVariants[] = {
      mma_variant<MmaTiling<float, 40, 32, 1>>(),        mma_variant<MmaTiling<float, 64, 32, 1>>(),
      mma_variant<MmaTiling<float, 80, 32, 1>>(),        mma_variant<MmaTiling<float, 160, 32, 1, 4, 2>>(),
      mma_variant<MmaTiling<float, 512, 16, 1, 2, 4>>(),
  };
  return kVariants;
}

}  // namespace headrace::cuda

#include "backends/cuda/attention/mma_kernel.cuh"

namespace headrace::cuda {

AttentionVariants mma_attention_float16() { return sixteen_bit_mma_variants<__half>(); }

}  // namespace headrace::cuda

#include "backends/cuda/attention/mma_kernel.cuh"

namespace headrace::cuda {

AttentionVariants mma_attention_bfloat16() { return sixteen_bit_mma_variants<__nv_bfloat16>(); }

}  // namespace headrace::cuda

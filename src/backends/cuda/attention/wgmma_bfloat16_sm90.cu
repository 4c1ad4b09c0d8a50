#include "backends/cuda/attention/wgmma_kernel.cuh"

namespace headrace::cuda {

AttentionVariants wgmma_attention_bfloat16() { return wgmma_variants<__nv_bfloat16>(); }

}  // namespace headrace::cuda

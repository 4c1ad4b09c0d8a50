#include "backends/cuda/attention/wgmma_kernel.cuh"

namespace headrace::cuda {

AttentionVariants wgmma_attention_float16() { return wgmma_variants<__half>(); }

}  // namespace headrace::cuda

#include "backends/cuda/attention/gradient_wgmma_kernel.cuh"

namespace headrace::cuda {

GradientVariants wgmma_gradient_bfloat16() { return wgmma_gradient_variants<__nv_bfloat16>(); }

}  // namespace headrace::cuda

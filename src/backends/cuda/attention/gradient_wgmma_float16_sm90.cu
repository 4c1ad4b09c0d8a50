#include "backends/cuda/attention/gradient_wgmma_kernel.cuh"

namespace headrace::cuda {

GradientVariants wgmma_gradient_float16() { return wgmma_gradient_variants<__half>(); }

}  // namespace headrace::cuda

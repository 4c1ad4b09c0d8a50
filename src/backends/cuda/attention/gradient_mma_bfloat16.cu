#include "backends/cuda/attention/gradient_mma_kernel.cuh"

namespace headrace::cuda {

GradientVariants mma_gradient_bfloat16() { return mma_gradient_variants<__nv_bfloat16>(); }

}  // namespace headrace::cuda

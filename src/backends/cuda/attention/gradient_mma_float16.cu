#include "backends/cuda/attention/gradient_mma_kernel.cuh"

namespace headrace::cuda {

GradientVariants mma_gradient_float16() { return mma_gradient_variants<__half>(); }

}  // namespace headrace::cuda

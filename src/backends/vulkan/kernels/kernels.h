// The recipe for each op.
#pragma once

#include "backends/vulkan/kernels/recipe.h"
#include "core/error.h"

namespace headrace::vulkan {

void plan_kernel(const Iota& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Copy& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Gather& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Elementwise& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Linear& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const GroupedLinear& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const MatMul& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Conv2d& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const ResizeNearest& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Pool2d& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const GroupMoments& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const GroupNorm& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const LayerNorm& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Softmax& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Reduce& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Attention& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Conv1d& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const NormFactors& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Lstm& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const ResizeLinear& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const CumulativeSum& op, const KernelSpec& spec, Recipe& recipe);
void plan_kernel(const Noise& op, const KernelSpec& spec, Recipe& recipe);

// Views, sources and the ops that passes expand.
template <class Other>
void plan_kernel(const Other& /*op*/, const KernelSpec& /*spec*/, Recipe& recipe) {
  throw InternalError("The op " + recipe.name + " has no Vulkan kernel.");
}

// Rows of `x`, scaled before the softmax by `scale`, and after it by `gain`.
struct SoftmaxRows {
  Address x, result;
  Layout x_layout, result_layout;
  float scale = 1, gain = 1;
};
void add_softmax(const SoftmaxRows& rows, Recipe& recipe);

}  // namespace headrace::vulkan

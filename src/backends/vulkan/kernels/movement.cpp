// Ops in which each thread makes one element, or a few neighbours, from a few others.
#include "backends/vulkan/kernels/kernels.h"

namespace headrace::vulkan {
namespace {

constexpr uint32_t kThreads = 256;

// The kinds of resample.comp.
enum class Resampling : uint8_t { kNearest, kMax, kMean };

void add_resampling(Resampling kind, const Pool2d& window, std::array<float, 2> step, const KernelSpec& spec,
                    Recipe& recipe) {
  const Layout& x = *spec.operands[0];
  const Layout& y = spec.result;
  const int64_t runs = ceil_div(y.shape[3], 4);
  const int64_t count = y.elements() / y.shape[3] * runs;
  recipe.add({.shader = "resample",
              .constants = Words(x.dtype, has_vectors(x, 4) && has_vectors(y, 4), kind),
              .groups = ceil_div(count, kThreads),
              .addresses = {Address::result(), Address::operand(0)},
              .push = Words(count, runs, y.shape, x.shape[1], x.shape[2], std::span(x.strides).first(3),
                            std::span(y.strides).first(3), window.window, window.stride, window.pad, step)});
}

}  // namespace

void plan_kernel(const Iota& op, const KernelSpec& /*spec*/, Recipe& recipe) {
  recipe.add({.shader = "iota",
              .groups = ceil_div(op.length, kThreads),
              .addresses = {Address::result()},
              .push = Words(op.length)});
}

void plan_kernel(const Gather& /*op*/, const KernelSpec& spec, Recipe& recipe) {
  const Layout& table = *spec.operands[Gather::kTable];
  const Layout& y = spec.result;
  recipe.add({.shader = "gather",
              .groups = ceil_div(y.elements(), kThreads),
              .addresses = {Address::result(), Address::operand(Gather::kTable), Address::operand(Gather::kIndices),
                            Address{Address::Space::kFault}.written()},
              .push = Words(y.elements(), table.shape, table.strides[0], y.strides[0], size_bytes(y.dtype))});
}

void plan_kernel(const ResizeNearest& op, const KernelSpec& spec, Recipe& recipe) {
  add_resampling(Resampling::kNearest, {}, op.step, spec, recipe);
}

void plan_kernel(const Pool2d& op, const KernelSpec& spec, Recipe& recipe) {
  add_resampling(op.kind == Pool2d::Kind::kMax ? Resampling::kMax : Resampling::kMean, op, {}, spec, recipe);
}

}  // namespace headrace::vulkan

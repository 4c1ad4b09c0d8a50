// Ops that reduce each row of a matrix, with a subgroup for a short row and a workgroup for a long one.
#include "backends/vulkan/kernels/kernels.h"

namespace headrace::vulkan {
namespace {

constexpr uint32_t kThreads = 256;

struct Teams {
  bool are_subgroups;
  int64_t groups;

  Teams(int64_t rows, int64_t width, const Traits& traits)
      : are_subgroups(width <= (rows >= 4 * traits.units ? 48 : 8) * traits.lanes),
        groups(are_subgroups ? ceil_div(rows, kThreads / traits.lanes) : rows) {}
};

}  // namespace

void add_softmax(const SoftmaxRows& rows, Recipe& recipe) {
  const Layout& x = rows.x_layout;
  const Layout& y = rows.result_layout;
  const Teams teams(x.shape[0], x.shape[1], recipe.traits);
  recipe.add({.shader = "softmax",
              .constants = Words(teams.are_subgroups, x.dtype, y.dtype, has_vectors(x, 4) && has_vectors(y, 4)),
              .groups = teams.groups,
              .addresses = {rows.result, rows.x},
              .push = Words(x.shape, y.shape[1], x.strides[0], y.strides[0], rows.scale, rows.gain)});
}

void plan_kernel(const Softmax& /*op*/, const KernelSpec& spec, Recipe& recipe) {
  add_softmax({Address::operand(0), Address::result(), *spec.operands[0], spec.result}, recipe);
}

void plan_kernel(const LayerNorm& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout& x = *spec.operands[LayerNorm::kX];
  const Teams teams(x.shape[0], x.shape[1], recipe.traits);
  recipe.add({.shader = "layer_norm",
              .constants = Words(teams.are_subgroups, x.dtype,
                                 have_vectors(spec.operands, 4) && has_vectors(spec.result, 4), op.activation),
              .groups = teams.groups,
              .addresses = {Address::result(), Address::operand(LayerNorm::kX), Address::operand(LayerNorm::kWeight),
                            Address::operand(LayerNorm::kBias)},
              .push = Words(x.shape, x.strides[0], spec.result.strides[0], op.epsilon, op.centered, op.unit_length)});
}

void plan_kernel(const Reduce& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout& x = *spec.operands[0];
  // Neighbouring threads take neighbouring rows where that is what lies together in memory.
  const bool is_across = x.shape[2] <= 16 || (x.strides[2] > 1 && x.shape[2] <= 4096 && spec.result.elements() >= 64);
  recipe.add({.shader = x.dtype == DType::kInt64 ? "reduce_integer" : "reduce_float",
              .constants = Words(is_across),
              .groups = ceil_div(spec.result.elements(), is_across ? kThreads : 1),
              .addresses = {Address::result(), Address::operand(0)},
              .push = Words(x.dtype, op.kind, spec.result.elements(), x.shape[1], x.shape[2], x.strides,
                            spec.result.strides)});
}

}  // namespace headrace::vulkan

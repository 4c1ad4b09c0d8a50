// The small ops of speech models.
#include "backends/vulkan/kernels/kernels.h"

namespace headrace::vulkan {
namespace {

constexpr uint32_t kThreads = 256;

}  // namespace

// Vulkan has no way for workgroups to wait for each other, so each step is a dispatch.
void plan_kernel(const Lstm& op, const KernelSpec& spec, Recipe& recipe) {
  const int64_t directions = spec.operands.size() > Lstm::kOperandsPerDirection ? 2 : 1;
  const Shape& gates = spec.operands[Lstm::kGates]->shape;
  const int64_t size = gates[2] / 4;
  std::vector<Address> addresses{Address::result()};
  Words table(directions, gates[0], gates[1], size, op.input_gate, op.forget_gate, op.cell_gate, op.output_gate,
              op.reversed, spec.result.strides[0], spec.result.strides[1]);
  for (int64_t direction = 0; direction < 2; ++direction) {
    const auto position = [&](size_t which) { return direction % directions * Lstm::kOperandsPerDirection + which; };
    for (size_t which = 0; which < Lstm::kOperandsPerDirection; ++which) {
      const std::optional<Layout>& operand = spec.operands[position(which)];
      addresses.push_back(Address::operand(position(which)));
      table.add(operand ? operand->strides[0] : 0);
    }
    table.add(spec.operands[position(Lstm::kGates)]->strides[1]);
  }
  recipe.name += "_steps";
  constexpr uint32_t kStepThreads = 128;
  recipe.add({.shader = "lstm",
              .threads = kStepThreads,
              .groups = ceil_div(directions * gates[1] * size, kStepThreads / recipe.traits.lanes),
              .addresses = std::move(addresses),
              .table = table,
              .rounds = static_cast<uint32_t>(gates[0])});
}

void plan_kernel(const ResizeLinear& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout& x = *spec.operands[0];
  recipe.add({.shader = "resize_linear",
              .groups = ceil_div(spec.result.elements(), kThreads),
              .addresses = {Address::result(), Address::operand(0)},
              .push = Words(spec.result.shape, x.shape[1], x.strides, spec.result.strides, op.centre, op.multiplier,
                            op.divisor)});
}

void plan_kernel(const CumulativeSum& op, const KernelSpec& spec, Recipe& recipe) {
  constexpr uint32_t kLineThreads = 64;
  const Layout& x = *spec.operands[0];
  recipe.add({.shader = "cumulative_sum",
              .threads = kLineThreads,
              .constants = Words(x.dtype == DType::kInt64, op.wide),
              .groups = ceil_div(x.shape[0] * x.shape[2], kLineThreads),
              .addresses = {Address::result(), Address::operand(0)},
              .push = Words(x.shape, x.strides, spec.result.strides)});
}

void plan_kernel(const Noise& op, const KernelSpec& /*spec*/, Recipe& recipe) {
  recipe.add({.shader = "noise",
              .groups = ceil_div(ceil_div(op.length, 4), kThreads),
              .addresses = {Address::result(), Address::operand(0)},
              .push = Words(op.length, op.stream, op.stream >> 32, op.kind == Noise::Kind::kNormal)});
}

}  // namespace headrace::vulkan

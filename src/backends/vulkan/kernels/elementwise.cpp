// Elementwise and Copy: the ops that visit tensors of any rank and strides.
#include <algorithm>

#include "backends/vulkan/kernels/kernels.h"

namespace headrace::vulkan {
namespace {

constexpr uint32_t kThreads = 256;
// As in places.glsl.
enum class Run : uint8_t { kVector, kRepeated, kStrided };

std::vector<Layout> coalesced(const KernelSpec& spec) {
  std::vector<Layout> layouts{spec.result};
  for (const std::optional<Layout>& operand : spec.operands) layouts.push_back(*operand);
  return coalesce(layouts);
}

int64_t item_count(const Shape& shape, int64_t run) {
  return element_count(shape) / shape.back() * ceil_div(shape.back(), run);
}

// The table of places.glsl, for threads that each take `run` elements of the last axis.
Words describe_places(const std::vector<Layout>& layouts, int64_t run) {
  const Shape& shape = layouts[0].shape;
  const size_t rank = shape.size();
  Words table(item_count(shape, run), shape.back());
  for (size_t i = 0; i < kMaxRank; ++i) table.add(divisor(i >= rank ? 1 : ceil_div(shape[rank - 1 - i], i ? 1 : run)));
  for (size_t tensor = 0; tensor <= Elementwise::kMaxOperands; ++tensor) {
    const Layout& layout = layouts[std::min(tensor, layouts.size() - 1)];
    table.add(layout.dtype);
    table.add(has_vectors(layout, run) ? Run::kVector : layout.strides.back() == 0 ? Run::kRepeated : Run::kStrided);
    for (size_t i = 0; i < kMaxRank; ++i) table.add(i < rank ? layout.strides[rank - 1 - i] : 0);
  }
  return table;
}

// Few pipelines serve every rank: the axes beyond a tensor's own have a size of 1.
size_t padded_rank(size_t rank) { return rank <= 2 ? 2 : rank <= 4 ? 4 : kMaxRank; }

}  // namespace

void plan_kernel(const Elementwise& op, const KernelSpec& spec, Recipe& recipe) {
  if (op.domain == Domain::kDouble && !recipe.traits.has_float64) {
    throw DeviceError(
        "This model computes in float64, and this Vulkan device lacks shaderFloat64. Convert the model's float64 "
        "tensors to float32, or use device=\"cpu\".");
  }
  const std::vector<Layout> layouts = coalesced(spec);
  const int64_t run = op.domain == Domain::kFloat ? 4 : 1;
  Words table = describe_places(layouts, run);
  for (const auto& [opcode, registers, constant] : op.program) {
    // Registers that the opcode does not read may hold any number.
    const auto used = [&, &registers = registers, count = arity(opcode)](int i) {
      return i < count ? registers[i] : 0;
    };
    table.add(static_cast<int>(opcode) | used(0) << 8 | used(1) << 16 | used(2) << 24);
    table.add(constant);
  }
  std::vector<Address> addresses{Address::result()};
  for (size_t i = 0; i < Elementwise::kMaxOperands; ++i) {
    addresses.push_back(i < spec.operands.size() ? Address::operand(i) : Address{});
  }
  recipe.add({.shader = op.domain == Domain::kFloat     ? "elementwise_float"
                        : op.domain == Domain::kInteger ? "elementwise_integer"
                                                        : "elementwise_double",
              .constants = Words(padded_rank(layouts[0].rank())),
              .groups = ceil_div(item_count(layouts[0].shape, run), kThreads),
              .addresses = std::move(addresses),
              .push = Words(spec.operands.size(), op.program.size()),
              .table = table});
}

void plan_kernel(const Copy& /*op*/, const KernelSpec& spec, Recipe& recipe) {
  const std::vector<Layout> layouts = coalesced(spec);
  const int64_t element_bytes = size_bytes(spec.result.dtype);
  int64_t run = kVectorBytes / element_bytes;
  while (run > 1 && !(has_vectors(layouts[0], run) && has_vectors(layouts[1], run))) run /= 2;
  recipe.add({.shader = "copy",
              .constants = Words(padded_rank(layouts[0].rank())),
              .groups = ceil_div(item_count(layouts[0].shape, run), kThreads),
              .addresses = {Address::result(), Address::operand(0)},
              .push = Words(element_bytes, run),
              .table = describe_places(layouts, run)});
}

}  // namespace headrace::vulkan

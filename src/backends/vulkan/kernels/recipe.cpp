#include "backends/vulkan/kernels/recipe.h"

#include <algorithm>
#include <bit>

namespace headrace::vulkan {

std::array<uint32_t, 4> divisor(int64_t value) {
  const auto wide = static_cast<uint64_t>(std::min<int64_t>(value, UINT32_MAX));
  const auto bits = static_cast<uint32_t>(std::bit_width(wide - 1));
  const uint64_t multiplier = (((uint64_t{1} << bits) - wide) << 32) / wide + 1;
  return {static_cast<uint32_t>(wide), static_cast<uint32_t>(multiplier), std::min(bits, 1U), std::max(bits, 1U) - 1};
}

bool has_vectors(const Layout& layout, int64_t count) {
  const size_t last = layout.rank() - 1;
  if (layout.shape[last] % count != 0 || (count > 1 && layout.strides[last] != 1)) return false;
  for (size_t axis = 0; axis < last; ++axis) {
    if (layout.shape[axis] > 1 && layout.strides[axis] % count != 0) return false;
  }
  return layout.alignment_bytes >= std::min(kVectorBytes, count * size_bytes(layout.dtype));
}

bool have_vectors(std::span<const std::optional<Layout>> layouts, int64_t count) {
  return std::ranges::all_of(layouts, [&](const auto& layout) { return !layout || has_vectors(*layout, count); });
}

}  // namespace headrace::vulkan

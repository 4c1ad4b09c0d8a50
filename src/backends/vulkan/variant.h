// All that decides a pipeline.
#pragma once

#include <compare>
#include <cstdint>
#include <string_view>
#include <vector>

namespace headrace::vulkan {

struct Variant {
  std::string_view shader;  // A literal.
  uint32_t threads = 256;
  std::vector<uint32_t> constants;  // From constant_id 2 on.

  auto operator<=>(const Variant&) const = default;
};

}  // namespace headrace::vulkan

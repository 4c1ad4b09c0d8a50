#include "backends/vulkan/kernels/spares.h"

#include <utility>

#include "backends/vulkan/kernels/product.h"

namespace headrace::vulkan {
namespace {

// A constant, by its position, that depends on a tensor's sizes.
struct Choice {
  std::string_view shader;
  size_t position;
  std::vector<uint32_t> values{0, 1};
};

const std::vector<Choice>& choices() {
  static const std::vector<uint32_t> ranks{2, 4, kMaxRank};
  static const std::vector<Choice> all{{"copy", 0, ranks},
                                       {"elementwise_float", 0, ranks},
                                       {"elementwise_integer", 0, ranks},
                                       {"layer_norm", 0},
                                       {"softmax", 0},
                                       {"softmax", 3},
                                       {"reduce_float", 0},
                                       {"reduce_integer", 0},
                                       {"largest", 2},
                                       {"pack_rows", 2}};
  return all;
}

}  // namespace

std::vector<Variant> spares_of(const Variant& variant, const Traits& traits) {
  if (variant.shader.starts_with("product_")) return spare_products(variant, traits);
  std::vector<Variant> spares{variant};
  for (const Choice& choice : choices()) {
    if (choice.shader != variant.shader) continue;
    for (const Variant& earlier : std::exchange(spares, {})) {
      for (const uint32_t value : choice.values) spares.emplace_back(earlier).constants[choice.position] = value;
    }
  }
  return spares;
}

}  // namespace headrace::vulkan

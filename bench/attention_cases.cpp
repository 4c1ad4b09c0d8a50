#include <fmt/format.h>

#include <cmath>

#include "cases.h"

namespace headrace::bench {
namespace {

struct Sizes {
  std::string_view workload;
  int64_t batch, heads, queries, keys, head_size;
};

constexpr Sizes kSizes[] = {
    {"sd15", 2, 8, 4096, 4096, 40},  {"sd15", 2, 8, 4096, 77, 40},   {"sd15", 2, 8, 1024, 1024, 80},
    {"sd15", 2, 8, 1024, 77, 80},    {"sd15", 2, 8, 256, 256, 160},  {"sd15", 2, 8, 256, 77, 160},
    {"sdxl", 2, 10, 4096, 4096, 64}, {"sdxl", 2, 10, 4096, 77, 64},  {"sdxl", 2, 20, 1024, 1024, 64},
    {"sdxl", 2, 20, 1024, 77, 64},   {"vae", 1, 1, 4096, 4096, 512}, {"vae", 1, 1, 16384, 16384, 512},
    {"wan", 1, 24, 7920, 7920, 128},
};

Case attention_case(const Sizes& sizes, DType dtype) {
  const auto [workload, batch, heads, queries, keys, head_size] = sizes;
  // As in the models, where one grouped product makes the queries, keys and values of self-attention side by side.
  const int64_t parts = queries == keys ? 3 : 1;
  const auto tokens = [&](int64_t count) {
    Layout layout = dense(dtype, {sizes.batch, count, parts * sizes.heads, sizes.head_size});
    layout.shape[2] = sizes.heads;
    return layout;
  };
  return {.name = fmt::format("attention/{}/{}x{}x{}x{}x{}", workload, batch, heads, queries, keys, head_size),
          .op = Attention{.scale = 1 / std::sqrt(static_cast<float>(head_size))},
          .operands = {tokens(queries), tokens(keys), tokens(keys), std::nullopt},
          .flops = static_cast<double>(4 * batch * heads * queries * keys * head_size)};
}

std::vector<Case> attention_cases(DType dtype) {
  std::vector<Case> cases;
  for (const Sizes& sizes : kSizes) cases.push_back(attention_case(sizes, dtype));
  return cases;
}

const bool kRegistered = register_cases(attention_cases);

}  // namespace
}  // namespace headrace::bench

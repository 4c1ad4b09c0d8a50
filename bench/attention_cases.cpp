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

// Training sd15 at batch 1 and 4 and sdxl at batch 1, then the sizes that docs/cuda-kernels-attention.md compares.
constexpr Sizes kGradientSizes[] = {
    {"sd15", 1, 8, 4096, 4096, 40},  {"sd15", 1, 8, 4096, 77, 40},    {"sd15", 1, 8, 1024, 1024, 80},
    {"sd15", 1, 8, 1024, 77, 80},    {"sd15", 1, 8, 256, 256, 160},   {"sd15", 1, 8, 256, 77, 160},
    {"sd15", 4, 8, 4096, 4096, 40},  {"sd15", 4, 8, 4096, 77, 40},    {"sd15", 4, 8, 1024, 1024, 80},
    {"sd15", 4, 8, 1024, 77, 80},    {"sd15", 4, 8, 256, 256, 160},   {"sd15", 4, 8, 256, 77, 160},
    {"sdxl", 1, 10, 4096, 4096, 64}, {"sdxl", 1, 10, 4096, 77, 64},   {"sdxl", 1, 20, 1024, 1024, 64},
    {"sdxl", 1, 20, 1024, 77, 64},   {"sd15", 2, 8, 4096, 4096, 40},  {"sd15", 2, 8, 4096, 77, 40},
    {"sd15", 2, 8, 1024, 1024, 80},  {"sdxl", 2, 10, 4096, 4096, 64}, {"sdxl", 2, 20, 1024, 1024, 64},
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

Case gradient_case(const Sizes& sizes, DType dtype) {
  Case one = attention_case(sizes, dtype);
  one.name.insert(one.name.find('/'), "_gradient");
  one.op = AttentionGradient{.scale = std::get<Attention>(one.op).scale};
  // The result and dy.
  one.operands.insert(one.operands.end(), 2, dense(dtype, {sizes.batch, sizes.queries, sizes.heads, sizes.head_size}));
  one.flops *= 2.5;  // Five products for the forward op's two.
  return one;
}

std::vector<Case> attention_cases(DType dtype) {
  std::vector<Case> cases;
  for (const Sizes& sizes : kSizes) cases.push_back(attention_case(sizes, dtype));
  Case& fp8 = cases.emplace_back(Case(cases.back()));
  fp8.name += "/fp8";
  std::get<Attention>(fp8.op).allow_fp8 = true;
  for (const Sizes& sizes : kGradientSizes) cases.push_back(gradient_case(sizes, dtype));
  return cases;
}

const bool kRegistered = register_cases(attention_cases);

}  // namespace
}  // namespace headrace::bench

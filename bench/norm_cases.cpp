#include <fmt/format.h>

#include "cases.h"

namespace headrace::bench {
namespace {

struct Sizes {
  std::string_view workload;
  int64_t batch, positions, channels;
};

constexpr Sizes kGroupNorms[] = {
    {"sd15", 2, 4096, 320},   {"sd15", 2, 4096, 640},   {"sd15", 2, 4096, 960},  {"sd15", 2, 1024, 320},
    {"sd15", 2, 1024, 640},   {"sd15", 2, 1024, 960},   {"sd15", 2, 1024, 1280}, {"sd15", 2, 1024, 1920},
    {"sd15", 2, 256, 640},    {"sd15", 2, 256, 1280},   {"sd15", 2, 256, 1920},  {"sd15", 2, 256, 2560},
    {"sd15", 2, 64, 1280},    {"sd15", 2, 64, 2560},    {"sdxl", 2, 16384, 320}, {"sdxl", 2, 16384, 640},
    {"sdxl", 2, 16384, 960},  {"sdxl", 2, 4096, 1280},  {"sdxl", 2, 4096, 1920}, {"sdxl", 2, 1024, 2560},
    {"vae", 1, 4096, 512},    {"vae", 1, 16384, 512},   {"vae", 1, 65536, 512},  {"vae", 1, 262144, 256},
    {"vae", 1, 1048576, 128}, {"vae", 1, 1048576, 256},
};

constexpr Sizes kLayerNorms[] = {
    {"sd15", 2, 4096, 320}, {"sd15", 2, 1024, 640},  {"sd15", 2, 256, 1280}, {"sd15", 2, 64, 1280},
    {"sdxl", 2, 4096, 640}, {"sdxl", 2, 1024, 1280}, {"wan", 1, 7920, 3072},
};

Case norm_case(const Op& op, const Sizes& sizes, const Layout& x) {
  const Layout channels = dense(x.dtype, {sizes.channels});
  return {
      .name = fmt::format("{}/{}/{}x{}x{}", name_of(op), sizes.workload, sizes.batch, sizes.positions, sizes.channels),
      .op = op,
      .operands = {x, channels, channels}};
}

std::vector<Case> norm_cases(DType dtype) {
  std::vector<Case> cases;
  for (const Sizes& sizes : kGroupNorms) {
    cases.push_back(norm_case(GroupNorm{.groups = 32, .activation = Activation::kSilu}, sizes,
                              dense(dtype, {sizes.batch, sizes.positions, sizes.channels})));
  }
  for (const Sizes& sizes : kLayerNorms) {
    cases.push_back(norm_case(LayerNorm{}, sizes, dense(dtype, {sizes.batch * sizes.positions, sizes.channels})));
  }
  return cases;
}

const bool kRegistered = register_cases(norm_cases);

}  // namespace
}  // namespace headrace::bench

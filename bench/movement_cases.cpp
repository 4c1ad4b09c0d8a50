// Kernels that only stream through memory. The plain copy shows what the device can reach.
#include "cases.h"

namespace headrace::bench {
namespace {

Case sum_case(std::string name, const Layout& x) {
  return {std::move(name), Elementwise{.result = x.type(), .program = {{Opcode::kAdd, {0, 1}}}}, {x, x}};
}

std::vector<Case> movement_cases(DType dtype) {
  const Layout large = dense(dtype, {1, 512, 512, 256});
  Layout channels_first = large;
  channels_first.strides = dense_strides(large.shape, {0, 3, 1, 2});
  return {
      {"movement/vae/copy", Copy{}, {large}},
      {"movement/vae/transpose", Copy{}, {channels_first}},
      {"movement/vae/resize", ResizeNearest{.size = {1024, 1024}, .step = {0.5F, 0.5F}}, {large}},
      sum_case("movement/vae/add", large),
      sum_case("movement/sd15/add", dense(dtype, {2, 64, 64, 320})),
      sum_case("movement/sd15/add_embeddings", dense(dtype, {2, 1280})),
  };
}

const bool kRegistered = register_cases(movement_cases);

}  // namespace
}  // namespace headrace::bench

#include "support/large_test.h"

namespace headrace::testing {
namespace {

class PastTwoBillionElements : public LargeTest {};
HEADRACE_TEST_ON(PastTwoBillionElements, {"cpu", "cuda"}, {DType::kFloat16});

TEST_P(PastTwoBillionElements, Elementwise) {
  const auto negate = [](int64_t periods) -> Op {
    return Elementwise{.result = {dtype(), {periods * 4104}}, .program = {{Opcode::kNeg, {0}}}};
  };
  check_periodic(negate, {normal({4104})}, 0, kExact);
}

TEST_P(PastTwoBillionElements, TransposingCopy) {
  check_periodic(Copy{}, {in_order(normal({1, 96, 320}), {0, 2, 1})}, 0, kExact);
}

TEST_P(PastTwoBillionElements, ResizeNearest) {
  const auto twice = [](int64_t periods) -> Op {
    return ResizeNearest{.size = {periods * 6, 200}, .step = {0.5F, 0.5F}};
  };
  check_periodic(twice, {normal({1, 3, 100, 128})}, 1, kExact);
}

TEST_P(PastTwoBillionElements, GroupNorm) {
  check_periodic(GroupNorm{.groups = 32}, {normal({1, 75, 128}, 3), normal({128}), normal({128})}, 1);
}

TEST_P(PastTwoBillionElements, LayerNorm) { check_periodic(LayerNorm{}, {normal({5, 1280}), kAbsent, kAbsent}, 0); }

// The stride keeps the arithmetic small.
TEST_P(PastTwoBillionElements, Convolution) {
  check_periodic(Conv2d{.stride = {16, 16}, .pad_before = {1, 1}, .pad_after = {1, 1}},
                 {normal({1, 16, 240, 64}), unit_weight({16, 64, 3, 3}), normal({16}), kAbsent, kAbsent}, 1);
}

TEST_P(PastTwoBillionElements, Product) {
  check_periodic(Linear{}, {normal({25, 1280}), unit_weight({8, 1280}), normal({8}), kAbsent}, 0);
}

// Too much arithmetic for a CPU's test.
class PastTwoBillionElementsOnCuda : public LargeTest {};
HEADRACE_TEST_ON(PastTwoBillionElementsOnCuda, {"cuda"}, {DType::kFloat16});

TEST_P(PastTwoBillionElementsOnCuda, Convolution) {
  check_periodic(Conv2d{.pad_before = {1, 1}, .pad_after = {1, 1}},
                 {normal({1, 3, 96, 64}), unit_weight({64, 64, 3, 3}), normal({64}), kAbsent, kAbsent}, 1);
}

TEST_P(PastTwoBillionElementsOnCuda, ProductWithALargeResult) {
  check_periodic(Linear{}, {normal({25, 64}), unit_weight({1280, 64}), normal({1280}), kAbsent}, 0);
}

TEST_P(PastTwoBillionElementsOnCuda, Attention) {
  const Shape keys{1, 77, 10, 64};
  check_periodic(Attention{.scale = 0.125F}, {normal({1, 25, 10, 64}), normal(keys), normal(keys), kAbsent}, 1);
}

}  // namespace
}  // namespace headrace::testing

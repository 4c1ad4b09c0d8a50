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

}  // namespace
}  // namespace headrace::testing

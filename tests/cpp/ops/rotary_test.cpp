// The rotary embedding, on the back ends that have a kernel for it.
#include "support/op_test.h"

namespace headrace::testing {
namespace {

class RotaryTest : public OpTest {
 protected:
  Operands operands(const Shape& x, int64_t weight_length = 0, double deviation = 1) {
    const auto table = [&] { return uniform(DType::kFloat32, {x[0], x[1], x[3]}, -1, 1); };
    return {normal(x, 0, deviation), table(), table(),
            weight_length == 0 ? kAbsent : std::optional(as_weight(normal({weight_length})))};
  }
};
HEADRACE_TEST_ON(RotaryTest, {"cuda"}, {DType::kFloat16, DType::kBFloat16});

TEST_P(RotaryTest, WithEachNormAtEachSize) {
  for (const Shape& x : {Shape{2, 7, 3, 8}, {1, 37, 1, 64}, {2, 5, 24, 128}, {1, 3, 40, 256}, {1, 3, 641, 8}}) {
    EXPECT_EQ(check(Rotary{}, operands(x)), "rotary_vectors");
    check(Rotary{.norm_heads = 1, .epsilon = 1e-6F}, operands(x, x[3], 300));
    check(Rotary{.norm_heads = x[2], .epsilon = 0.5F}, operands(x, x[2] * x[3]));
    check(Rotary{.norm_heads = x[2], .epsilon = 1e-6F}, operands(x));
  }
}

TEST_P(RotaryTest, TablesSharedByABatch) {
  Operands all = operands({3, 9, 2, 32});
  all[Rotary::kOwn] = uniform(DType::kFloat32, {1, 9, 32}, -1, 1);
  EXPECT_EQ(check(Rotary{}, all), "rotary_vectors");
}

TEST_P(RotaryTest, NanStaysInItsHead) {
  Operands all = operands({1, 4, 6, 16});
  all[Rotary::kX] = with_element(all[Rotary::kX]->tensor, 133, kNan);
  check(Rotary{.norm_heads = 1, .epsilon = 1e-6F}, all);
}

}  // namespace
}  // namespace headrace::testing

// Float32 attention from products of float16 halves. It takes only large problems, so a sample of queries is compared.
#include <cmath>

#include "support/op_test.h"

namespace headrace::testing {
namespace {

class HalvedAttentionTest : public OpTest {
 protected:
  void SetUp() override {
    OpTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (!backend().description().ends_with("(sm_90a)")) GTEST_SKIP() << "This needs Hopper.";
  }

  Operands operands(const Shape& queries, int64_t keys, double value_mean = 0) {
    const Shape shape{queries[0], keys, queries[2], queries[3]};
    return {normal(queries, 0, 2), normal(shape), normal(shape, value_mean), kAbsent};
  }

  // Every 67th token, counted from the last.
  static HostTensor sample(const HostTensor& tokens) {
    constexpr int64_t kStep = 67;
    const Shape& shape = tokens.type.shape;
    const int64_t token_size = shape[2] * shape[3];
    HostTensor some{{tokens.type.dtype, {shape[0], ceil_div(shape[1], kStep), shape[2], shape[3]}}};
    for (int64_t i = 0; i < std::ssize(tokens.values); ++i) {
      if ((shape[1] - 1 - i / token_size % shape[1]) % kStep == 0) some.values.push_back(tokens.values[i]);
    }
    return some;
  }

  void check_sample(Operands all, bool slices_result = false) const {
    const TensorType type = all[Attention::kQuery]->tensor.type;
    const Attention op{.scale = 1 / std::sqrt(static_cast<float>(type.shape[3]))};
    Placement placement{.result = slices_result ? sliced(Layout::row_major(type)) : Layout::row_major(type)};
    for (const auto& operand : all) placement.operands.push_back(operand ? std::optional(operand->layout) : kAbsent);
    const RunResult run = run_kernel(backend(), op, all, placement, /*replay=*/true);
    EXPECT_EQ(run.kernels[0], "attention_halved");
    all[Attention::kQuery] = sample(all[Attention::kQuery]->tensor);
    EXPECT_TRUE(is_close(sample(run.outputs[0]), expected_result(op, all), usual_tolerance(dtype())));
  }
};
HEADRACE_TEST_ON(HalvedAttentionTest, {"cuda"}, {DType::kFloat32});

TEST_P(HalvedAttentionTest, HeadOfTheVae) { check_sample(operands({1, 2048, 1, 512}, 2048)); }

TEST_P(HalvedAttentionTest, SeveralHeadsThatAreOutermostInMemory) {
  Operands all = operands({2, 2050, 2, 164}, 2049);
  for (const size_t i : {Attention::kQuery, Attention::kKey}) all[i] = in_order(all[i]->tensor, {0, 2, 1, 3});
  check_sample(all);
}

TEST_P(HalvedAttentionTest, SumsOverSeveralSpansDoNotDrift) {
  check_sample(operands({1, 2100, 1, 200}, 6001, /*value_mean=*/4));
}

// Chunks are whole steps, so the spans before the last are longer than their share and leave it too few keys.
TEST_P(HalvedAttentionTest, LastSpanWithAnEmptyChunk) {
  check_sample(operands({1, 3073, 1, 164}, 12'292), /*slices_result=*/true);
}

TEST_P(HalvedAttentionTest, OperandsOfZeros) {
  for (const size_t operand : {Attention::kQuery, Attention::kKey, Attention::kValue}) {
    Operands all = operands({1, 2048, 1, 164}, 2048);
    std::ranges::fill(all[operand]->tensor.values, 0);
    check_sample(all);
  }
}

TEST_P(HalvedAttentionTest, NanInAKeyStaysInItsHead) {
  Operands all = operands({1, 2048, 2, 164}, 2048);
  all[Attention::kKey]->tensor.values[1500 * 2 * 164 + 7] = kNan;
  check_sample(all);
}

TEST_P(HalvedAttentionTest, NumbersBeyondTheRangeOfFloat16) {
  constexpr int kSize = 192;
  Operands all = operands({1, 2048, 1, kSize}, 2200);
  const auto scale = [&](size_t operand, auto exponent) {
    std::vector<double>& values = all[operand]->tensor.values;
    for (int i = 0; i < std::ssize(values); ++i) values[i] = std::ldexp(values[i], exponent(i / kSize));
  };
  scale(Attention::kQuery, [](int token) { return 40 - token % 3; });
  scale(Attention::kKey, [](int token) { return -40 - token % 4; });
  scale(Attention::kValue, [](int token) { return 60 + token / 700; });
  check_sample(all);
}

TEST_P(HalvedAttentionTest, NanAndInfinityStayInTheirQueryOrChannel) {
  constexpr int64_t kSize = 192;
  Operands all = operands({1, 2048, 1, kSize}, 2200);
  all[Attention::kQuery]->tensor.values[2047 * kSize + 9] = kNan;
  all[Attention::kValue]->tensor.values[70 * kSize + 3] = kNan;
  all[Attention::kValue]->tensor.values[1500 * kSize + 100] = kInf;
  check_sample(all);
}

}  // namespace
}  // namespace headrace::testing

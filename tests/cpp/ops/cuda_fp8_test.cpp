// Products and attention in fp8. A product's operands are mostly ones that fp8 holds, so its tolerance stays narrow.
#ifdef HEADRACE_WITH_CUDA

#include <cmath>

#include "backends/cuda/attention/jobs.h"
#include "choosing_for.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

constexpr Linear kFp8{.allow_fp8 = true};
// The tensor cores keep about 14 bits of a sum of fp8 products.
const double kSumTolerance = usual_tolerance(DType::kBFloat16);
// Rounding to 4 bits errs by 2.7% of a normal value, and attention rounds four tensors.
constexpr double kRoundedTolerance = 0.07;

class Fp8Test : public OpTest {
 protected:
  void SetUp() override {
    OpTest::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    if (!cuda::query_device(0).hopper) GTEST_SKIP() << "Only a Hopper GPU can run all these kernels.";
  }

  // Neighbouring rows have different units.
  HostTensor held_by_fp8(const Shape& shape, int exponent = 0) {
    HostTensor matrix = normal(shape);
    for (int64_t i = 0; i < std::ssize(matrix.values); ++i) {
      const int row_exponent = exponent + static_cast<int>(i / shape[1] % 3) - 1;
      matrix.values[i] = std::ldexp(round_to(DType::kFloat8E4M3, matrix.values[i]), row_exponent);
    }
    return matrix;
  }

  Operand weight(int64_t out, int64_t in) { return as_weight(held_by_fp8({out, in}, -std::ilogb(in) / 2)); }

  Operands linear(int64_t rows, int64_t in, int64_t out, bool gated = false) {
    const int64_t columns = gated ? 2 * out : out;
    return {held_by_fp8({rows, in}), weight(columns, in), normal({columns}), normal({rows, out}), normal({out})};
  }

  std::string check_on(int sm_count, const Op& op, const Operands& operands, double tolerance = kSumTolerance) {
    const cuda::DeviceInfo geforce{.compute_capability = 89, .sm_count = sm_count};
    return check_chosen_for(as_geforce ? geforce : with_sms(sm_count), backend(), op, operands,
                            expected_result(op, operands), tolerance);
  }

  static Attention attention(int64_t size) {
    return {.scale = 1 / std::sqrt(static_cast<float>(size)), .allow_fp8 = true};
  }

  Operands heads(const Shape& queries, int64_t keys) {
    const Shape shape{queries[0], keys, queries[2], queries[3]};
    return {normal(queries), normal(shape), normal(shape), kAbsent};
  }

  bool as_geforce = false;
};
HEADRACE_TEST_ON(Fp8Test, {"cuda"}, {DType::kFloat16, DType::kBFloat16});

TEST_P(Fp8Test, EveryTileShape) {
  EXPECT_EQ(check_on(4, kFp8, linear(2300, 400, 384)), "linear_scaled_fp8_wgmma_128x128_turns");
  EXPECT_EQ(check_on(4, kFp8, linear(2300, 400, 320)), "linear_scaled_fp8_wgmma_128x160_turns");
  EXPECT_EQ(check_on(4, kFp8, linear(200, 2064, 480)), "linear_scaled_fp8_wgmma_128x256");
  EXPECT_EQ(check_on(4, kFp8, linear(200, 400, 1600)), "linear_scaled_fp8_wgmma_128x160_turns_paired");
}

TEST_P(Fp8Test, EveryEpilogueAndLayout) {
  EXPECT_THAT(check(kFp8, {held_by_fp8({133, 48}), weight(96, 48), kAbsent, kAbsent}, kSumTolerance), HasSubstr("fp8"));
  EXPECT_THAT(
      check(Linear{.activation = Activation::kGeluTanh, .allow_fp8 = true}, linear(133, 144, 64), kSumTolerance),
      HasSubstr("fp8"));
  constexpr Linear kGeglu{.activation = Activation::kGelu, .gated = true, .allow_fp8 = true};
  EXPECT_EQ(check_on(4, kGeglu, linear(1100, 400, 224, true)), "linear_scaled_fp8_wgmma_128x128_turns");
  EXPECT_EQ(check_on(4, kGeglu, linear(200, 2064, 512, true)), "linear_scaled_fp8_wgmma_128x256_paired");
}

TEST_P(Fp8Test, KernelOfGeforceCards) {
  as_geforce = true;
  EXPECT_EQ(check_on(2, kFp8, linear(300, 400, 288)), "linear_scaled_fp8_mma_matrices");
  constexpr Linear kGeglu{.activation = Activation::kGelu, .gated = true, .allow_fp8 = true};
  EXPECT_EQ(check_on(2, kGeglu, linear(300, 144, 224, true)), "linear_scaled_fp8_mma_matrices");
  // Fewer steps than stages, so that a block loads for several tiles at once.
  const Operands parts{held_by_fp8({300, 48}), weight(160, 48), normal({160}), weight(32, 48), kAbsent};
  EXPECT_EQ(check_on(1, GroupedLinear{.allow_fp8 = true}, parts), "grouped_linear_fp8_mma_matrices");
}

TEST_P(Fp8Test, GroupedParts) {
  const Operands operands{held_by_fp8({201, 272}), weight(160, 272), normal({160}), weight(32, 272), kAbsent,
                          weight(288, 272),        normal({288})};
  EXPECT_THAT(check(GroupedLinear{.allow_fp8 = true}, operands, kSumTolerance), HasSubstr("grouped_linear_fp8"));
}

TEST_P(Fp8Test, RowsOfAnyLengthAndSize) {
  EXPECT_THAT(check_on(4, kFp8, linear(9, 16384, 32), 2 * kSumTolerance), HasSubstr("fp8"));
  EXPECT_THAT(check_on(4, kFp8, linear(9, 16400, 32)), Not(HasSubstr("fp8")));
  EXPECT_THAT(check_on(4, kFp8, linear(9, 72, 32)), Not(HasSubstr("fp8")));
  for (const int exponent : {-12, 12}) {
    const Operands operands{normal({50, 256}, 0, std::ldexp(1, exponent)), unit_weight({64, 256}), kAbsent, kAbsent};
    EXPECT_THAT(check_on(4, kFp8, operands, kRoundedTolerance), HasSubstr("fp8"));
  }
}

TEST_P(Fp8Test, NanStaysInItsRowOrColumnAndZerosStayZero) {
  HostTensor x = with_element(held_by_fp8({20, 64}), 3 * 64 + 5, kNan);
  std::fill_n(x.values.begin(), 64, 0);
  const HostTensor matrix = with_element(weight(32, 64).tensor, 7 * 64, kNan);
  EXPECT_THAT(check_on(4, kFp8, {x, matrix, kAbsent, kAbsent}), HasSubstr("fp8"));
}

TEST_P(Fp8Test, InfinityIsNeverMadeFinite) {
  const Operands operands{with_element(held_by_fp8({1, 64}), 5, kInf), weight(32, 64), kAbsent, kAbsent};
  const RunResult run = run_graph(device(), single_op_case(kFp8, operands));
  EXPECT_THAT(run.kernels[0], HasSubstr("fp8"));
  EXPECT_THAT(run.outputs[0].values, ::testing::Each(::testing::IsNan()));
}

TEST_P(Fp8Test, AttentionAtRaggedSizes) {
  for (const auto& [queries, keys] :
       {std::pair<Shape, int64_t>{{2, 135, 3, 128}, 300}, {{1, 5, 1, 128}, 128}, {{1, 70, 2, 96}, 7}}) {
    EXPECT_THAT(check(attention(queries[3]), heads(queries, keys), kRoundedTolerance), HasSubstr("attention_fp8"));
  }
  EXPECT_THAT(check(attention(64), heads({1, 70, 2, 64}, 90)), Not(HasSubstr("fp8")));
}

// With 140 heads a block takes several jobs.
TEST_P(Fp8Test, AttentionOverSeveralJobs) {
  const Operands operands = heads({1, 130, 140, 128}, 140);
  const RunResult run = run_graph(device(), single_op_case(attention(128), operands));
  EXPECT_THAT(run.kernels[0], HasSubstr("attention_fp8"));
  EXPECT_LT(relative_l2_error(run.outputs[0], expected_result(attention(128), operands)), kRoundedTolerance);
}

TEST_P(Fp8Test, AttentionInShortJobs) {
  const cuda::AttentionJobs jobs = cuda::balanced_jobs(4, 322, 3, 5);
  EXPECT_LT(jobs.whole_count, jobs.count);
  EXPECT_THAT(check_on(5, attention(128), heads({2, 322, 2, 128}, 600), kRoundedTolerance), HasSubstr("attention_fp8"));
}

TEST_P(Fp8Test, AttentionToKeysWithALargeMeanAndTilesOfOtherUnits) {
  Operands operands = heads({1, 64, 1, 128}, 640);
  const auto change = [&](size_t operand, auto function) {
    std::vector<double>& values = operands[operand]->tensor.values;
    for (int i = 0; i < std::ssize(values); ++i) values[i] = round_to(dtype(), function(values[i], i / 128, i % 128));
  };
  change(Attention::kQuery, [](double x, int token, int) { return std::ldexp(x, -(token % 3)); });
  change(Attention::kKey,
         [](double x, int token, int channel) { return std::ldexp(x, -(token / 128 % 2)) + channel % 5 * 10; });
  change(Attention::kValue, [](double x, int token, int) { return std::ldexp(x, token / 128 % 3 + 9); });
  EXPECT_THAT(check(attention(128), operands, kRoundedTolerance), HasSubstr("attention_fp8"));
}

// Roundings of both signs cancel in such a sum, which leaves what the tensor cores drop.
TEST_P(Fp8Test, AttentionOverManyValuesOfOneSignDoesNotDrift) {
  constexpr int64_t kKeys = 16384;
  Operands operands = heads({1, 8, 1, 128}, kKeys);
  operands[Attention::kValue] = normal({1, kKeys, 1, 128}, 4);
  EXPECT_THAT(check_on(4, attention(128), operands, 0.01), HasSubstr("attention_fp8"));
}

// The sink has no value and 2^18 times the weight of each other key, which together still have a twentieth.
TEST_P(Fp8Test, AttentionKeepsTheManySmallWeightsBesideASink) {
  constexpr int64_t kKeys = 16384;
  for (const int64_t sink : {int64_t{5}, kKeys - 5}) {
    const HostTensor query = with_element(normal({1, 1, 1, 128}, 0, 0), 0, 8);
    const HostTensor keys = with_element(normal({1, kKeys, 1, 128}, 0, 0), sink * 128, 18);
    HostTensor values = normal({1, kKeys, 1, 128}, 4);
    std::fill_n(values.values.begin() + sink * 128, 128, 0);
    EXPECT_THAT(check_on(4, attention(128), {query, keys, values, kAbsent}, 0.02), HasSubstr("attention_fp8"));
  }
}

TEST_P(Fp8Test, AttentionToTilesWhoseScoresLieFarApart) {
  for (const int step : {-32, -16, 16, 32}) {
    Operands operands = heads({1, 40, 1, 128}, 384);
    for (int64_t i = 0; i < 40; ++i) operands[Attention::kQuery]->tensor.values[i * 128] = i % 3 == 0 ? 0 : 8;
    for (int i = 0; i < 384; ++i) {
      const int tile = i / 128;
      operands[Attention::kKey]->tensor.values[int64_t{128} * i] = step * tile;
    }
    EXPECT_THAT(check_on(4, attention(128), operands, kRoundedTolerance), HasSubstr("attention_fp8"));
  }
}

TEST_P(Fp8Test, AttentionNeverHidesANan) {
  for (const size_t operand : {Attention::kQuery, Attention::kKey, Attention::kValue}) {
    Operands operands = heads({1, 1, 2, 128}, 300);
    const int64_t token = operand == Attention::kQuery ? 0 : 200;
    operands[operand] = with_element(operands[operand]->tensor, token * 256 + 3, kNan);
    const std::vector<double> result = run_graph(device(), single_op_case(attention(128), operands)).outputs[0].values;
    EXPECT_TRUE(std::isnan(result[3])) << operand;
    EXPECT_TRUE(std::all_of(result.begin() + 128, result.end(), [](double x) { return std::isfinite(x); })) << operand;
  }
}

}  // namespace
}  // namespace headrace::testing

#endif  // HEADRACE_WITH_CUDA

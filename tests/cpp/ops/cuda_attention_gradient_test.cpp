// The CUDA kernels of AttentionGradient, against its expansion in float64.
#include <algorithm>
#include <cmath>

#include "support/op_test.h"

namespace headrace::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

struct Sizes {
  int64_t batch, heads, queries, keys, size;

  Shape query() const { return {batch, queries, heads, size}; }
  Shape key() const { return {batch, keys, heads, size}; }
  Shape mask() const { return {batch, heads, queries, keys}; }
};

class CudaAttentionGradientTest : public OpTest {
 protected:
  static AttentionGradient op(const Sizes& sizes, bool causal = false) {
    return {.scale = 1 / std::sqrt(static_cast<float>(sizes.size)), .causal = causal};
  }

  // Adds the forward result and dy to an Attention's operands.
  static Operands completed(const AttentionGradient& op, Operands operands, HostTensor dy) {
    const HostTensor result = expected_result(Attention{.scale = op.scale, .causal = op.causal}, operands);
    operands.emplace_back(make_tensor(result.type, result.values));
    operands.emplace_back(std::move(dy));
    return operands;
  }

  // Queries are doubled so that the softmax is far from uniform.
  Operands operands(const AttentionGradient& op, const Sizes& sizes, std::optional<Operand> mask = {}) {
    return completed(op, {normal(sizes.query(), 0, 2), normal(sizes.key()), normal(sizes.key()), std::move(mask)},
                     normal(sizes.query()));
  }

  std::string check_sizes(const Sizes& sizes, bool causal = false, std::optional<Operand> mask = {}) {
    return check(op(sizes, causal), operands(op(sizes, causal), sizes, std::move(mask)));
  }

  // The gradients of the query, the key and the value.
  static std::array<HostTensor, 3> parts(const HostTensor& all, const Sizes& sizes) {
    std::array<HostTensor, 3> three{HostTensor{{all.type.dtype, sizes.query()}},
                                    HostTensor{{all.type.dtype, sizes.key()}},
                                    HostTensor{{all.type.dtype, sizes.key()}}};
    auto next = all.values.begin();
    for (HostTensor& part : three) {
      part.values.assign(next, next + part.type.elements());
      next += part.type.elements();
    }
    return three;
  }

  // Judges each gradient by its own magnitude. Returns the kernel.
  std::string check_parts(const Sizes& sizes, const Operands& all) const {
    const RunResult run = run_graph(device(), single_op_case(op(sizes), all));
    EXPECT_THAT(run.kernels, ElementsAre(StartsWith("attention_gradient_")));
    const auto actual = parts(run.outputs[0], sizes);
    const auto expected = parts(expected_result(op(sizes), all), sizes);
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(is_close(actual[i], expected[i], usual_tolerance(dtype()))) << "part " << i << ", " << run.kernels[0];
    }
    return run.kernels[0];
  }

  // A mask that changes nothing keeps a problem from the Hopper kernels.
  std::vector<std::optional<Operand>> masks_for_both_paths(const Sizes& sizes) const {
    return {kAbsent, broadcast(HostTensor{{dtype(), {1}}, {0}}, sizes.mask())};
  }

  std::string fast_path() const {
    return backend().description().ends_with("(sm_90a)") ? "attention_gradient_wgmma_" : "attention_gradient_mma_";
  }
};
HEADRACE_TEST_ON(CudaAttentionGradientTest, {"cuda"}, {DType::kFloat16, DType::kBFloat16});

TEST_P(CudaAttentionGradientTest, HeadSizesOfStableDiffusion) {
  for (const int64_t size : {40, 64, 80, 128, 160}) {
    EXPECT_THAT(check_sizes({2, 2, 200, 333, size}), StartsWith(fast_path()));
  }
}

TEST_P(CudaAttentionGradientTest, OtherHeadSizes) {
  for (const int64_t size : {1, 4, 8, 13, 32, 48, 72, 96, 100, 152, 159}) check_sizes({1, 2, 19, 70, size});
}

TEST_P(CudaAttentionGradientTest, LengthsAroundTileEdges) {
  for (const Size2d lengths :
       {Size2d{1, 1}, {1, 257}, {129, 1}, {64, 64}, {63, 65}, {128, 128}, {193, 127}, {5, 2049}}) {
    check_sizes({1, 2, lengths[0], lengths[1], 64});
  }
}

TEST_P(CudaAttentionGradientTest, CrossAttentionSharesItsQueriesAmongBlocks) {
  for (const int64_t size : {40, 64, 80, 160}) {
    const Sizes sizes{2, 1, 1030, 77, size};
    EXPECT_THAT(check_sizes(sizes), EndsWith("_split"));
    EXPECT_THAT(check_sizes(sizes, false, broadcast(normal({sizes.keys}), sizes.mask())), EndsWith("_split"));
  }
}

// With 140 heads a block takes several jobs, and the wider tilings need fewer rounds.
TEST_P(CudaAttentionGradientTest, MoreJobsThanTheDeviceRunsAtOnce) {
  for (const Sizes sizes : {Sizes{2, 70, 130, 130, 40}, Sizes{2, 70, 130, 77, 64}, Sizes{2, 70, 70, 70, 80},
                            Sizes{2, 70, 20, 20, 128}, Sizes{2, 70, 66, 66, 160}}) {
    EXPECT_THAT(check_parts(sizes, operands(op(sizes), sizes)), Not(HasSubstr("split")));
  }
}

TEST_P(CudaAttentionGradientTest, Causal) {
  for (const Sizes sizes : {Sizes{2, 3, 77, 77, 64}, Sizes{1, 1, 700, 700, 40}, Sizes{1, 1, 50, 200, 128},
                            Sizes{1, 1, 200, 50, 80}, Sizes{1, 1, 70, 70, 160}}) {
    check_sizes(sizes, /*causal=*/true);
  }
}

TEST_P(CudaAttentionGradientTest, Masks) {
  const Sizes sizes{2, 2, 70, 141, 64};
  check_sizes(sizes, false, normal(sizes.mask()));
  check_sizes(sizes, false, in_order(normal(sizes.mask()), {0, 3, 2, 1}));
  check_sizes(sizes, false, uniform(DType::kBool, sizes.mask(), 0, 2));
  // Its exponential overflows wherever a padded query's peak is not taken off.
  check_sizes(sizes, false, broadcast(normal({sizes.batch, 1, 1, sizes.keys}, 100), sizes.mask()));
}

TEST_P(CudaAttentionGradientTest, QueriesThatSeeNoKeyOrOnlyLateOnes) {
  const Sizes sizes{1, 1, 20, 300, 64};
  const double lowest = -(2 - epsilon(dtype())) * (dtype() == DType::kFloat16 ? 0x1p15 : 0x1p127);
  for (const double term : {-kInf, lowest}) {
    HostTensor mask{{dtype(), sizes.mask()}};
    // A whole row of the lowest float16 leaves a float32 score only a few digits.
    const int64_t step = term == lowest && dtype() == DType::kFloat16 ? 15 : 20;
    for (int64_t i = 0; i < mask.type.elements(); ++i) {
      mask.values.push_back(i % sizes.keys < i / sizes.keys * step ? term : 0);
    }
    check_sizes(sizes, false, mask);
  }
}

TEST_P(CudaAttentionGradientTest, ZeroAndNegativeScales) {
  for (const float scale : {0.0F, -0.125F}) {
    const AttentionGradient scaled{.scale = scale};
    check(scaled, operands(scaled, {1, 2, 30, 77, 64}));
  }
}

TEST_P(CudaAttentionGradientTest, HeadsOutermostInMemory) {
  const Sizes sizes{2, 3, 70, 90, 64};
  Operands all = operands(op(sizes), sizes);
  for (std::optional<Operand>& operand : all) {
    if (operand) operand = in_order(operand->tensor, {0, 2, 1, 3});
  }
  EXPECT_THAT(check(op(sizes), all), StartsWith(fast_path()));
}

// Here dP passes 65,504, but no weight is near 1 and so dS and the gradients fit in float16.
TEST_P(CudaAttentionGradientTest, LossScaleOverflowsNothingThatFits) {
  const Sizes sizes{1, 1, 40, 1000, 64};
  for (const std::optional<Operand>& mask : masks_for_both_paths(sizes)) {
    check_parts(sizes, completed(op(sizes),
                                 {normal(sizes.query(), 0, 0.5), normal(sizes.key()), normal(sizes.key(), 0, 4), mask},
                                 normal(sizes.query(), 0, 4000)));
  }
}

TEST_P(CudaAttentionGradientTest, LossScaleKeepsTheDigitsOfSmallValues) {
  const Sizes sizes{1, 1, 40, 1000, 64};
  for (const std::optional<Operand>& mask : masks_for_both_paths(sizes)) {
    check_parts(sizes,
                completed(op(sizes), {normal(sizes.query()), normal(sizes.key()), normal(sizes.key(), 0, 0.001), mask},
                          normal(sizes.query(), 0, 4000)));
  }
}

TEST_P(CudaAttentionGradientTest, OverflowInDyReachesEveryGradientOfItsHeadAlone) {
  const Sizes sizes{2, 1, 70, 90, 40};
  const auto is_finite = [](double value) { return std::isfinite(value); };
  for (const std::optional<Operand>& mask : masks_for_both_paths(sizes)) {
    for (const double bad : {kInf, -kInf, kNan}) {
      Operands all = operands(op(sizes), sizes, mask);
      // The first query of the second image lies just past the last of the first.
      all[AttentionGradient::kDy] = with_element(normal(sizes.query()), element_count(sizes.query()) / 2, bad);
      const RunResult run = run_graph(device(), single_op_case(op(sizes), all));
      for (const HostTensor& part : parts(run.outputs[0], sizes)) {
        const auto second = part.values.begin() + part.type.elements() / 2;
        EXPECT_TRUE(std::all_of(part.values.begin(), second, is_finite));
        EXPECT_FALSE(is_finite(*second));
      }
    }
  }
}

TEST_P(CudaAttentionGradientTest, WiderHeadsAreExpanded) {
  const Sizes sizes{1, 1, 20, 30, 168};
  const GraphCase wide = single_op_case(op(sizes), operands(op(sizes), sizes));
  EXPECT_THAT(check_graph(wide, 2 * usual_tolerance(dtype())), ::testing::Each(Not(StartsWith("attention_gradient"))));
}

}  // namespace
}  // namespace headrace::testing

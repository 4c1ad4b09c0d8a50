// The ops of training other than attention: as kernels where a back end has them, and elsewhere as their expansions.
#include "support/op_test.h"

namespace headrace::testing {
namespace {

using ::testing::ContainsRegex;

constexpr Size2d k3x3{3, 3};

class TrainingOpTest : public OpTest {
 protected:
  // Returns the kernel, or nothing if the op was expanded. Only float32 weight gradients may be on CUDA.
  std::string check_either(const Op& op, const Operands& operands, double tolerance) const {
    const bool is_expanded =
        GetParam().device != "cuda" || (std::holds_alternative<WeightGradient>(op) && dtype() == DType::kFloat32);
    if (!is_expanded) return check(op, operands, tolerance);
    check_graph(single_op_case(op, operands), tolerance);
    return "";
  }
  std::string check_either(const Op& op, const Operands& operands) const {
    return check_either(op, operands, usual_tolerance(dtype()));
  }

  static void expect_kernel(const std::string& kernel, const std::string& pattern) {
    if (kernel.empty()) return;
    EXPECT_THAT(kernel, ContainsRegex(pattern));
  }

  std::string check_linear(int64_t rows, int64_t in, int64_t out, DType result = DType::kFloat32) {
    return check_either(WeightGradient{.dtype = result}, {normal({1, 1, rows, in}), normal({1, 1, rows, out})});
  }

  std::string check_3x3(const Shape& x, int64_t out, int64_t stride = 1, int64_t pad = 1,
                        DType result = DType::kFloat32) {
    const auto length = [&](int64_t input) { return (input + pad - 2) / stride + 1; };
    return check_either(
        WeightGradient{.taps = k3x3, .stride = {stride, stride}, .pad_before = {pad, pad}, .dtype = result},
        {normal(x), normal({x[0], length(x[1]), length(x[2]), out})});
  }

  void check_group_norm(const Shape& shape, int64_t groups, Activation activation, bool with_extras) {
    const HostTensor x = normal(shape, 3, 2);
    const auto extra = [&](const Shape& size) { return with_extras ? std::optional<Operand>(normal(size)) : kAbsent; };
    const HostTensor moments = expected_result(GroupMoments{.groups = groups}, {x});
    Operands operands{x, normal(shape), extra({shape[2]}), extra({shape[2]}),
                      make_tensor(moments.type, moments.values)};
    const GroupNormSums first{.groups = groups, .activation = activation};
    check_either(first, operands, usual_tolerance(DType::kFloat32));
    const HostTensor sums = expected_result(first, operands);
    operands.emplace_back(make_tensor(sums.type, sums.values));
    operands.push_back(extra(shape));
    check_either(GroupNormGradient{.groups = groups, .activation = activation}, operands);
  }

  void check_layer_norm(const Shape& shape, int64_t part_rows, bool centered, bool with_extras) {
    const auto extra = [&](const Shape& size) { return with_extras ? std::optional<Operand>(normal(size)) : kAbsent; };
    const HostTensor x = normal(shape, 3, 2);
    check_either(LayerNormSums{.centered = centered, .part_rows = part_rows}, {x, normal(shape)},
                 usual_tolerance(DType::kFloat32));
    check_either(LayerNormGradient{.centered = centered}, {x, normal(shape), extra({shape[1]}), extra(shape)});
  }
};
HEADRACE_TEST_EVERY_FLOAT(TrainingOpTest);

TEST_P(TrainingOpTest, WeightGradientOfALinear) {
  expect_kernel(check_linear(77, 200, 136), "^weight_gradient_(wg)?mma");
  check_linear(1, 72, 40);
  check_linear(33, 5, 3);
  check_linear(70, 16, 264, dtype());
  check_linear(19, 30, 9, dtype());
  expect_kernel(check_linear(4001, 24, 16), "_split$");
  check_either(WeightGradient{}, {normal({2, 5, 7, 24}), normal({2, 5, 7, 40})});
}

TEST_P(TrainingOpTest, WeightGradientOfAConvolution) {
  expect_kernel(check_3x3({2, 9, 11, 40}, 72), "^weight_gradient_(wg)?mma_64x288");
  check_3x3({1, 8, 8, 4}, 24);
  check_3x3({1, 5, 17, 16}, 4, 1, 1, dtype());
  check_3x3({1, 1, 1, 3}, 5);
  check_3x3({1, 12, 10, 8}, 8, 1, 0);
  expect_kernel(check_3x3({3, 40, 33, 8}, 8), "_split$");
}

TEST_P(TrainingOpTest, WeightGradientOfAStridedConvolution) {
  expect_kernel(check_3x3({2, 19, 34, 40}, 24, 2), "^weight_gradient_mma_64x288");
  check_3x3({1, 16, 16, 8}, 72, 2, 0);
}

TEST_P(TrainingOpTest, WeightGradientOfOtherWindowsIsExpanded) {
  const WeightGradient op{.taps = {1, 2}, .dilation = {1, 3}};
  check_graph(single_op_case(op, {normal({1, 4, 9, 8}), normal({1, 4, 6, 8})}), usual_tolerance(dtype()));
}

TEST_P(TrainingOpTest, WeightGradientPassesInfinityAndNanOn) {
  const HostTensor x = with_element(normal({1, 8, 8, 8}), 219, kInf);
  const HostTensor dy = with_element(normal({1, 8, 8, 16}), 300, kNan);
  check_either(WeightGradient{}, {x, dy});
  check_either(WeightGradient{.taps = k3x3, .pad_before = {1, 1}}, {x, dy});
}

TEST_P(TrainingOpTest, SumsOverflowWhereTheOperandsTypeDoes) {
  const auto run = [&](const Op& op, const Operands& operands) {
    return run_graph(device(), single_op_case(op, operands)).outputs[0].values;
  };
  const HostTensor x = uniform(dtype(), {1, 1, 4000, 8}, 20, 21);
  const auto overflows =
      ::testing::Each(::testing::ResultOf([](double sum) { return sum == kInf; }, dtype() == DType::kFloat16));
  EXPECT_THAT(run(WeightGradient{}, {x, x}), overflows);
  EXPECT_THAT(run(ColumnSums{}, {HostTensor{{dtype(), {1, 4000, 8}}, x.values}}), overflows);
}

TEST_P(TrainingOpTest, PackWeight) {
  const Axes channels_last{0, 2, 3, 1};
  for (const DType from : {DType::kFloat32, dtype()}) {
    const auto pack = [&](bool transposed, const Shape& shape, const Axes& order = {0, 1, 2, 3}) {
      return check_either(PackWeight{.dtype = dtype(), .transposed = transposed},
                          {as_weight(in_order(uniform(from, shape, -2, 2), order))}, kExact);
    };
    expect_kernel(pack(false, {19, 72, 3, 3}), "_taps$");
    expect_kernel(pack(false, {19, 72, 3, 3}, channels_last), "_vectors$");
    expect_kernel(pack(false, {19, 72, 1, 1}), "_vectors$");
    expect_kernel(pack(true, {136, 24, 3, 3}), "_turned$");
    expect_kernel(pack(true, {24, 40, 2, 3}, channels_last), "_turned$");
    expect_kernel(pack(true, {136, 72, 1, 1}), "_turned$");
    for (const bool transposed : {false, true}) expect_kernel(pack(transposed, {5, 3, 3, 2}), "_elements$");
  }
}

TEST_P(TrainingOpTest, GroupedCast) {
  for (const size_t count : {size_t{1}, size_t{5}, GroupedCast::kMaxParts}) {
    Operands parts;
    for (int64_t i = 0; parts.size() < count; ++i)
      parts.emplace_back(uniform(DType::kFloat32, {8 + i % 7 * 152}, -2, 2));
    check_either(GroupedCast{.dtype = dtype()}, parts, kExact);
  }
}

TEST_P(TrainingOpTest, ColumnSums) {
  expect_kernel(check_either(ColumnSums{}, {normal({3, 77, 136})}), "_whole$");
  expect_kernel(check_either(ColumnSums{}, {normal({2, 2501, 72})}), "_chunks$");
  check_either(ColumnSums{.dtype = dtype()}, {normal({1, 3001, 5})});
  check_either(ColumnSums{.dtype = dtype()}, {normal({1, 1, 200})});
  check_either(ColumnSums{}, {with_element(with_element(normal({1, 40, 16}), 17, kInf), 35, kNan)});
}

TEST_P(TrainingOpTest, GroupNorm) {
  check_group_norm({2, 67, 160}, 16, Activation::kSilu, true);
  check_group_norm({1, 1301, 24}, 3, Activation::kSilu, false);
  check_group_norm({2, 9, 400}, 2, Activation::kNone, true);
  check_group_norm({1, 35, 72}, 72, Activation::kNone, false);
  for (const Activation activation : kActivations) check_group_norm({2, 11, 15}, 3, activation, true);
}

TEST_P(TrainingOpTest, GroupMomentsOfSmallAndLargeImages) {
  for (const Shape& shape : {Shape{2, 67, 320}, {1, 2001, 80}}) check(GroupMoments{.groups = 8}, {normal(shape, 3)});
}

TEST_P(TrainingOpTest, LayerNorm) {
  check_layer_norm({77, 320}, 5, true, true);
  check_layer_norm({9, 1280}, 1, false, true);
  check_layer_norm({1100, 24}, 1030, true, false);
  check_layer_norm({13, 37}, 100, true, true);
  check_layer_norm({3, 10'248}, 2, true, false);
}

TEST_P(TrainingOpTest, NormsWithFloat32Weights) {
  if (GetParam().device == "vulkan") GTEST_SKIP() << "Only training makes these, which Vulkan does not run.";
  const auto row = [&](const Shape& x, uint64_t seed) { return random_normal({DType::kFloat32, {x.back()}}, seed); };
  for (const Shape& shape : {Shape{2, 16, 320}, {1, 2001, 80}, {2, 11, 20}}) {
    const HostTensor x = normal(shape, 3, 2);
    const HostTensor moments = expected_result(GroupMoments{.groups = 4}, {x});
    check(GroupNorm{.groups = 4, .activation = Activation::kSilu}, {x, row(shape, 1), row(shape, 2)});
    check_either(GroupNormSums{.groups = 4, .activation = Activation::kSilu},
                 {x, normal(shape), row(shape, 1), row(shape, 2), make_tensor(moments.type, moments.values)},
                 usual_tolerance(DType::kFloat32));
  }
  for (const Shape& shape : {Shape{77, 320}, {13, 37}}) {
    check(LayerNorm{}, {normal(shape), row(shape, 1), row(shape, 2)});
    check_either(LayerNormGradient{}, {normal(shape), normal(shape), row(shape, 1), normal(shape)});
  }
}

// More tiles than the GPU has SMs, so that a block takes several.
class TrainingOpOnCudaTest : public TrainingOpTest {
 protected:
  void check_large(const WeightGradient& op, const Shape& x, int64_t out) {
    const GraphCase one = single_op_case(op, {normal(x), normal({x[0], x[1], x[2], out})});
    EXPECT_THAT(check_graph(one, usual_tolerance(dtype())), ::testing::ElementsAre(ContainsRegex("^weight_gradient")));
  }
};
HEADRACE_TEST_ON(TrainingOpOnCudaTest, {"cuda"}, {DType::kFloat16});

TEST_P(TrainingOpOnCudaTest, WeightGradientOfALinear) {
  check_large({}, {1, 1, 77, 2056}, 2600);
  check_large({}, {1, 1, 1100, 2040}, 2040);
  check_large({}, {1, 1, 2100, 1500}, 1900);
  check_large({}, {1, 1, 8200, 320}, 320);
}

TEST_P(TrainingOpOnCudaTest, WeightGradientOfAConvolution) {
  const WeightGradient op{.taps = k3x3, .pad_before = {1, 1}};
  check_large(op, {1, 8, 8, 960}, 1000);
  check_large(op, {3, 16, 24, 552}, 520);
}

}  // namespace
}  // namespace headrace::testing

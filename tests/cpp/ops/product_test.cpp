#include "support/op_test.h"

namespace headrace::testing {
namespace {

struct Sizes {
  int64_t rows, in, out;
};

class ProductTest : public OpTest {
 protected:
  // With a bias.
  Operands operands(const Sizes& sizes) {
    return {normal({sizes.rows, sizes.in}), as_weight(unit_weight({sizes.out, sizes.in})),
            as_weight(normal({sizes.out})), kAbsent};
  }

  void check_with_residual(const Linear& op, const Sizes& sizes, std::optional<double> tolerance = {}) {
    Operands all = operands(sizes);
    all[Linear::kResidual] = normal({sizes.rows, op.gated ? sizes.out / 2 : sizes.out});
    check(op, all, tolerance);
  }

  // Every other part has a bias. Parts beyond what the back end takes are dropped.
  void check_grouped(int64_t rows, int64_t in, const std::vector<int64_t>& widths) {
    const int64_t parts = std::min(std::ssize(widths), backend().capabilities().max_grouped_linears);
    Operands all{normal({rows, in})};
    for (int64_t part = 0; part < parts; ++part) {
      all.emplace_back(as_weight(unit_weight({widths[part], in})));
      all.push_back(part % 2 == 0 ? std::optional(as_weight(normal({widths[part]}))) : kAbsent);
    }
    check_kernel(GroupedLinear{}, all);
  }
};
HEADRACE_TEST_EVERY_FLOAT(ProductTest);

TEST_P(ProductTest, LinearAtTheWidthsOfTheUNet) {
  for (const Sizes sizes : {Sizes{300, 320, 320}, {154, 768, 640}, {128, 1280, 256}, {40, 5120, 128}}) {
    check(Linear{}, operands(sizes));
  }
}

TEST_P(ProductTest, LinearWithFewRows) {
  for (const int64_t rows : {1, 2, 3, 8, 9, 17}) check(Linear{}, operands({rows, 320, 136}));
  check_with_residual({.activation = Activation::kSilu}, {2, 2816, 72});
}

TEST_P(ProductTest, LinearAtAwkwardSizes) {
  for (const Sizes sizes :
       {Sizes{1, 1, 1}, {7, 3, 5}, {65, 8, 8}, {129, 72, 264}, {63, 33, 131}, {257, 4, 4}, {5, 1001, 3}}) {
    check_with_residual({}, sizes);
  }
}

TEST_P(ProductTest, LinearWithMoreTilesThanTheDeviceRunsAtOnce) { check_with_residual({}, {40'000, 16, 8}); }

TEST_P(ProductTest, LinearWithoutBias) {
  check(Linear{}, {normal({130, 128}), as_weight(unit_weight({192, 128})), kAbsent, kAbsent});
}

TEST_P(ProductTest, LinearActivationsComeBeforeTheResidual) {
  for (const Activation activation : kActivations) check_with_residual({.activation = activation}, {70, 64, 72});
  // Few rows and a long sum, which a back end may split.
  check_with_residual({.activation = Activation::kGelu}, {64, 4096, 128});
}

TEST_P(ProductTest, GatedLinear) {
  const Linear geglu{.activation = Activation::kGelu, .gated = true};
  for (const Sizes sizes : {Sizes{140, 320, 1280}, {2, 64, 256}, {33, 40, 80}, {9, 7, 6}, {32, 2560, 256}}) {
    check(geglu, operands(sizes));
  }
  check_with_residual({.activation = Activation::kSilu, .gated = true}, {70, 64, 272});
  check(Linear{.gated = true}, {normal({70, 64}), as_weight(unit_weight({128, 64})), kAbsent, kAbsent});
}

TEST_P(ProductTest, LinearKeepsNanInItsRow) {
  for (const int64_t rows : {2, 70}) {
    check(Linear{.activation = Activation::kRelu},
          {with_element(normal({rows, 72}), 72, kNan), as_weight(unit_weight({40, 72})), kAbsent, kAbsent});
  }
}

TEST_P(ProductTest, GroupedLinear) {
  check_grouped(200, 320, {320, 320, 320});
  check_grouped(154, 256, {320, 320, 640, 128});
  check_grouped(2, 1280, {320, 64, 128});
  check_grouped(19, 24, {8, 72, 136});
  check_grouped(5, 13, {3, 1, 70});
}

TEST_P(ProductTest, GroupedLinearWithTheMostParts) {
  const std::vector<int64_t> widths(backend().capabilities().max_grouped_linears, 16);
  for (const int64_t rows : {2, 77}) check_grouped(rows, 64, widths);
}

TEST_P(ProductTest, MatMul) {
  check(MatMul{}, {normal({2, 3, 70, 64}), normal({2, 3, 64, 136})});
  check(MatMul{}, {normal({1, 2, 33, 17}), normal({1, 2, 17, 5})});
  check(MatMul{}, {normal({3, 1, 1, 300}), normal({3, 1, 300, 1})});
  check(MatMul{}, {normal({1, 1, 9, 1}), normal({1, 1, 1, 11})});
}

TEST_P(ProductTest, MatMulOfTransposedAndBroadcastOperands) {
  const Shape a{2, 3, 40, 24};
  const Shape b{2, 3, 24, 56};
  check(MatMul{}, {in_order(normal(a), {0, 2, 1, 3}), in_order(normal(b), {0, 3, 1, 2})});
  check(MatMul{}, {in_order(normal(a), {0, 1, 3, 2}), broadcast(normal({24, 56}), b)});
  check(MatMul{}, {broadcast(normal({3, 1, 24}), a), in_order(normal(b), {2, 3, 0, 1})});
}

TEST_P(ProductTest, MatMulWithMoreMatricesThanAGridAxisHolds) {
  check(MatMul{}, {normal({2, 35'000, 1, 2}), normal({2, 35'000, 2, 1})});
}

class ProductSumTest : public OpTest {};
HEADRACE_TEST_ON(ProductSumTest, {"cuda"}, {DType::kFloat16, DType::kBFloat16});

TEST_P(ProductSumTest, AnyRankAndEitherOrderOfB) {
  for (const auto [rows, depth, columns] :
       {Sizes{320, 32, 640}, {154, 4, 72}, {70, 52, 136}, {33, 17, 5}, {1, 256, 129}}) {
    for (const Axes& order : {Axes{0, 1, 2, 3}, Axes{0, 1, 3, 2}}) {
      EXPECT_EQ(check_kernel(MatMul{}, {normal({1, 1, rows, depth}), in_order(normal({1, 1, depth, columns}), order),
                                        normal({1, 1, rows, columns}), uniform(DType::kFloat32, {}, 0.2, 0.4)}),
                "matmul_sum");
    }
  }
}

class Tf32ProductTest : public ProductTest {};
HEADRACE_TEST_EVERY_BACKEND(Tf32ProductTest);

// TF32 has the precision of float16.
TEST_P(Tf32ProductTest, StaysWithinThePrecisionOfTf32) {
  const double tolerance = epsilon(DType::kFloat16);
  check_with_residual({.allow_tf32 = true}, {130, 320, 136}, tolerance);
  check(MatMul{.allow_tf32 = true}, {normal({2, 2, 70, 64}), normal({2, 2, 64, 40})}, tolerance);
}

}  // namespace
}  // namespace headrace::testing

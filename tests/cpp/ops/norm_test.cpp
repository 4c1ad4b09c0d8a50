#include "support/op_test.h"

namespace headrace::testing {
namespace {

constexpr GroupNorm kNormThenSilu{.groups = 32, .activation = Activation::kSilu};

class NormTest : public OpTest {
 protected:
  Operands with_affine(const HostTensor& x) {
    const Shape channels{x.type.shape.back()};
    return {x, as_weight(normal(channels, 1, 0.5)), as_weight(normal(channels))};
  }

  // Means and deviations that differ along every axis, so that statistics of the wrong elements show.
  HostTensor uneven(const Shape& shape) {
    HostTensor x = normal(shape);
    const HostTensor centers = normal({shape.back()});
    const auto count = static_cast<double>(x.values.size());
    for (size_t i = 0; i < x.values.size(); ++i) {
      const double progress = static_cast<double>(i) / count;
      x.values[i] = x.values[i] * (0.5 + progress) + centers.values[i % shape.back()] + 2 * progress;
    }
    return make_tensor(x.type, x.values);
  }

  // As far from zero as the type can be and still resolve a deviation of 1. Summing squares in float32 would lose
  // (mean / deviation)^2 * 2^-24 of the variance: 6% in float32 and 0.5% in float16.
  static double large_mean() {
    if (dtype() == DType::kFloat32) return 1000;
    return dtype() == DType::kFloat16 ? 300 : 50;
  }
  // Even a perfect float32 mean is off by up to mean * 2^-24, and so is every result.
  static double large_mean_tolerance() { return usual_tolerance(dtype()) + large_mean() * epsilon(DType::kFloat32); }
};
HEADRACE_TEST_EVERY_FLOAT(NormTest);

TEST_P(NormTest, GroupNormAtTheChannelsOfTheUNet) {
  for (const int64_t channels : {320, 640, 960, 1280, 1920, 2560}) {
    check(kNormThenSilu, with_affine(uneven({2, channels > 1000 ? 16 : 67, channels})));
  }
}

TEST_P(NormTest, GroupNormOfManyPositions) {
  check(kNormThenSilu, with_affine(uneven({1, 4099, 128})));
  check(GroupNorm{.groups = 4}, with_affine(uneven({2, 4096, 40})));
  check(GroupNorm{.groups = 2}, with_affine(uneven({1, 70'001, 8})));
}

TEST_P(NormTest, GroupNormAtAwkwardSizes) {
  check(GroupNorm{.groups = 3}, with_affine(uneven({3, 35, 21})));
  check(GroupNorm{.groups = 1}, with_affine(uneven({2, 130, 48})));
  check(GroupNorm{.groups = 24}, with_affine(uneven({2, 77, 24})));
  check(GroupNorm{.groups = 32}, with_affine(uneven({2, 1, 512})));
  check(GroupNorm{.groups = 2}, with_affine(uneven({1, 3, 10'000})));
  check(GroupNorm{.groups = 1}, with_affine(uneven({70'000, 2, 2})));
}

TEST_P(NormTest, GroupNormActivationsAndOptionalOperands) {
  const Shape shape{2, 30, 64};
  for (const Activation activation : kActivations) {
    check(GroupNorm{.groups = 8, .activation = activation}, with_affine(uneven(shape)));
  }
  check(GroupNorm{.groups = 8, .epsilon = 0.5F}, {uneven(shape), kAbsent, kAbsent});
  check(GroupNorm{.groups = 8}, {uneven(shape), normal({64}), kAbsent});
  check(GroupNorm{.groups = 8}, {uneven(shape), kAbsent, normal({64})});
}

TEST_P(NormTest, GroupNormWithALargeMean) {
  for (const Shape& shape : {Shape{2, 64, 40}, Shape{1, 20'000, 16}}) {
    check(GroupNorm{.groups = 4}, with_affine(normal(shape, large_mean())), large_mean_tolerance());
  }
}

// A corner pixel is often an outlier, so it is a poor stand-in for the mean.
TEST_P(NormTest, GroupNormWithAnOutlierFirst) {
  check(GroupNorm{.groups = 2}, with_affine(with_element(normal({1, 20'000, 16}), 0, 2000)));
}

TEST_P(NormTest, GroupNormOfValuesWhoseSquaresOverflowFloat16) {
  check(kNormThenSilu, with_affine(normal({1, 100, 128}, 0, 10'000)));
}

TEST_P(NormTest, GroupNormKeepsNanInItsGroup) {
  const GroupNorm op{.groups = 4, .activation = Activation::kRelu};
  for (const int64_t positions : {50, 5000}) check(op, with_affine(with_element(normal({2, positions, 40}), 89, kNan)));
}

TEST_P(NormTest, GroupMomentsOfAStrip) {
  // Means and variances as large as the counts, which would otherwise hide their errors.
  for (const Shape& shape : {Shape{2, 4099, 128}, {3, 35, 20}, {2, 1, 512}, {2, 3, 20'000}}) {
    HostTensor x = uneven(shape);
    for (double& value : x.values) value = 30 * value + 3000;
    check(GroupMoments{.groups = 4}, {make_tensor(x.type, x.values)}, usual_tolerance(DType::kFloat32));
  }
}

TEST_P(NormTest, GroupNormOfAStripTakesTheGivenMoments) {
  for (const Shape& shape : {Shape{2, 4099, 512}, {3, 35, 20}, {2, 1, 64}, {2, 3, 20'000}}) {
    for (const int64_t strips : {1, 70}) {
      Operands operands = with_affine(uneven(shape));
      operands.emplace_back(uniform(DType::kFloat32, {shape[0], strips, 4, GroupMoments::kMomentCount}, 1, 5));
      check(GroupNorm{.groups = 4, .activation = Activation::kSilu}, operands);
    }
  }
}

TEST_P(NormTest, LayerNormAtTheWidthsOfTheModels) {
  for (const int64_t width : {320, 512, 640, 768, 1024, 1280, 1536, 3072}) {
    check(LayerNorm{}, with_affine(uneven({37, width})));
  }
}

TEST_P(NormTest, LayerNormAtAwkwardSizes) {
  for (const Shape& shape : {Shape{3, 1}, {5, 7}, {9, 33}, {1, 2056}, {3, 4099}, {2, 40'000}, {20'000, 8}}) {
    check(LayerNorm{}, with_affine(uneven(shape)));
  }
}

TEST_P(NormTest, RmsNormAndOptionalOperands) {
  for (const int64_t width : {512, 77, 9000}) {
    check(LayerNorm{.centered = false}, {uneven({5, width}), normal({width}), kAbsent});
  }
  check(LayerNorm{.epsilon = 0.5F}, {uneven({5, 64}), kAbsent, kAbsent});
  check(LayerNorm{}, {uneven({5, 64}), kAbsent, normal({64})});
}

TEST_P(NormTest, UnitLengthWithAnActivation) {
  for (const int64_t width : {160, 256, 1024, 77}) {
    check(LayerNorm{.epsilon = 1e-12F, .centered = false, .unit_length = true, .activation = Activation::kSilu},
          with_affine(uneven({37, width})));
  }
  // Every row is shorter than this, and is only divided by it.
  check(LayerNorm{.epsilon = 500, .centered = false, .unit_length = true}, {normal({5, 64}), kAbsent, kAbsent});
}

TEST_P(NormTest, LayerNormWithALargeMean) {
  for (const int64_t width : {320, 20'000}) {
    check(LayerNorm{}, with_affine(normal({4, width}, large_mean())), large_mean_tolerance());
  }
}

TEST_P(NormTest, LayerNormKeepsNanInItsRow) {
  check(LayerNorm{}, with_affine(with_element(normal({9, 320}), 700, kNan)));
}

}  // namespace
}  // namespace headrace::testing

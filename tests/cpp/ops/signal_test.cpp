#include <numeric>

#include "backends/noise.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

using ::testing::ElementsAre;

class SignalTest : public OpTest {
 protected:
  Operands lstm_operands(int64_t steps, int64_t batch, int64_t size, int directions, bool with_states) {
    Operands operands;
    for (int i = 0; i < directions; ++i) {
      operands.emplace_back(normal({steps, batch, 4 * size}));
      operands.emplace_back(as_weight(unit_weight({4 * size, size})));
      for (const Shape& shape : {Shape{4 * size}, {batch, size}, {batch, size}}) {
        operands.push_back(with_states ? std::optional<Operand>(normal(shape)) : kAbsent);
      }
    }
    return operands;
  }

  std::vector<double> run_values(const GraphCase& test) const { return run_graph(device(), test).outputs[0].values; }
};
HEADRACE_TEST_EVERY_BACKEND(SignalTest);

TEST_P(SignalTest, NormFactors) {
  for (const Shape& shape : {Shape{1, 1, 5}, {2, 240, 514}, {1, 9001, 128}, {3, 700, 22}}) {
    check(NormFactors{}, {normal(shape, 1, 2), normal({shape[0], shape[2]}), normal({shape[0], shape[2]})});
  }
  check(NormFactors{.epsilon = 0.1F}, {normal({2, 50, 40}), kAbsent, kAbsent});
  check(NormFactors{.base_gain = 0}, {normal({2, 50, 40}), broadcast(normal({40}), {2, 40}), kAbsent});
}

TEST_P(SignalTest, NormFactorsWhereTheMeanDwarfsTheDeviation) {
  // The gain makes the factors as large as the means, so that both count.
  check(NormFactors{.base_gain = 1000}, {normal({1, 5000, 32}, 1000, 1), kAbsent, kAbsent});
}

TEST_P(SignalTest, Lstm) {
  const std::string kernel = check(Lstm{}, lstm_operands(37, 1, 256, 2, true));
  EXPECT_THAT(kernel,
              GetParam().device == "cpu" ? ::testing::Matcher<std::string>("lstm") : ::testing::StartsWith("lstm_"));
}

TEST_P(SignalTest, LstmWithGatesInAnotherOrder) {
  check(Lstm{.forget_gate = 2, .cell_gate = 3, .output_gate = 1}, lstm_operands(9, 3, 100, 2, false));
}

TEST_P(SignalTest, LstmReversed) { check(Lstm{.reversed = true}, lstm_operands(5, 2, 7, 1, true)); }

TEST_P(SignalTest, LstmReversedOverManySequences) { check(Lstm{.reversed = true}, lstm_operands(5, 19, 7, 1, true)); }

TEST_P(SignalTest, LstmOverMoreSequencesThanTheDeviceRunsAtOnce) { check(Lstm{}, lstm_operands(2, 19, 130, 1, true)); }

TEST_P(SignalTest, LstmOfOtherSizes) {
  check(Lstm{}, lstm_operands(1, 1, 1, 1, true));
  check(Lstm{}, lstm_operands(4, 2, 300, 1, true));
}

TEST_P(SignalTest, ResizeLinear) {
  check(ResizeLinear{.size = 3900, .divisor = 300}, {normal({9, 13, 1})});
  check(ResizeLinear{.size = 13, .multiplier = 300}, {in_order(normal({2, 3900, 9}), {0, 2, 1})});
  check(ResizeLinear{.size = 20, .centre = 0, .multiplier = 6, .divisor = 19}, {normal({2, 7, 5})});
  check(ResizeLinear{.size = 4, .divisor = 4}, {normal({1, 1, 3})});
}

TEST_P(SignalTest, CumulativeSum) {
  check(CumulativeSum{}, {normal({2, 500, 9}, 1)});
  check(CumulativeSum{}, {in_order(normal({70, 10, 3}), {2, 0, 1})});
  check(CumulativeSum{}, {uniform(DType::kInt64, {1, 300, 1}, -1e12, 1e12)}, kExact);
  check(CumulativeSum{.wide = true}, {uniform(DType::kFloat32, {1, 50'000, 1}, 0, 1)}, epsilon(DType::kFloat32));
}

TEST_P(SignalTest, NoiseIsTheSameEverywhere) {
  const HostTensor seed = make_tensor({DType::kInt64, {}}, {0x1p40 + 7});
  for (const int64_t length : {1, 6, 4099}) {
    check(Noise{.kind = Noise::Kind::kUniform, .length = length, .stream = 3}, {seed}, kExact);
    check(Noise{.length = length}, {seed});
  }
}

TEST_P(SignalTest, NoiseIsStandardNormal) {
  constexpr int64_t kLength = 200'000;
  const auto draw = [&](double seed, int64_t stream) {
    return run_values(
        single_op_case(Noise{.length = kLength, .stream = stream}, {make_tensor({DType::kInt64, {}}, {seed})}));
  };
  const auto mean_product = [](const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0) / kLength;
  };
  const std::vector<double> x = draw(0, 0);
  std::vector<double> next = x;
  std::rotate(next.begin(), next.begin() + 1, next.end());
  EXPECT_NEAR(mean_product(x, x), 1, 0.015);
  for (const std::vector<double>& other : {std::vector<double>(kLength, 1), next, draw(1, 0), draw(0, 1)}) {
    EXPECT_NEAR(mean_product(x, other), 0, 0.01);
  }
}

TEST(Philox, GivesThePublishedAnswer) {
  const RandomWords x = philox(0, 0, 0);
  EXPECT_THAT((std::array{x.a, x.b, x.c, x.d}), ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
}

}  // namespace
}  // namespace headrace::testing

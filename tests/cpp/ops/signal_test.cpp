#include <cmath>
#include <complex>
#include <numbers>
#include <numeric>

#include "backends/noise.h"
#include "graph/indexing.h"
#include "graph/signal_layers.h"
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
  check(Lstm{.forget_gate = 2, .cell_gate = 3, .output_gate = 1}, lstm_operands(9, 3, 100, 2, false));
  check(Lstm{.reversed = true}, lstm_operands(5, 19, 7, 1, true));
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
  std::ranges::rotate(next, next.begin() + 1);
  EXPECT_NEAR(mean_product(x, x), 1, 0.015);
  for (const std::vector<double>& other : {std::vector<double>(kLength, 1), next, draw(1, 0), draw(0, 1)}) {
    EXPECT_NEAR(mean_product(x, other), 0, 0.01);
  }
}

TEST(Philox, GivesThePublishedAnswer) {
  const RandomWords x = philox(0, 0, 0);
  EXPECT_THAT((std::array{x.a, x.b, x.c, x.d}), ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
}

TEST_P(SignalTest, StftIsTheFourierTransformOfEachFrame) {
  for (const build::Framing& framing : {build::Framing{20, 5}, {15, 4, false}, {512, 128}}) {
    GraphCase test;
    const HostTensor signal = normal({2, 700});
    const HostTensor window = normal({framing.length});
    const Value x = test.add_input(signal);
    test.graph.add_output(build::stft(test.graph, x, test.add_input(window), framing));
    const HostTensor actual = run_graph(device(), test).outputs[0];
    const Shape& shape = actual.type.shape;
    ASSERT_THAT(shape, ElementsAre(2, (700 - framing.length) / framing.hop + 1,
                                   framing.one_sided ? framing.length / 2 + 1 : framing.length, 2));
    HostTensor expected{actual.type};
    for (int64_t i = 0; i < shape[0] * shape[1] * shape[2]; ++i) {
      const int64_t bin = i % shape[2];
      const int64_t start = i / shape[2] / shape[1] * 700 + i / shape[2] % shape[1] * framing.hop;
      std::complex<double> sum;
      for (int64_t n = 0; n < framing.length; ++n) {
        const double angle = -2 * std::numbers::pi * static_cast<double>(bin * n) / static_cast<double>(framing.length);
        sum += signal.values[start + n] * window.values[n] * std::polar(1.0, angle);
      }
      expected.values.insert(expected.values.end(), {sum.real(), sum.imag()});
      if (2 * bin % framing.length == 0) {
        ASSERT_EQ(actual.values[2 * i + 1], 0);
      }
    }
    EXPECT_TRUE(is_close(actual, expected, usual_tolerance(dtype())));
  }
}

TEST_P(SignalTest, InverseStftUndoesStft) {
  for (const build::Framing& framing : {build::Framing{20, 5}, {15, 5}}) {
    GraphCase test;
    const HostTensor signal = normal({2, 300});
    const Value x = test.add_input(signal);
    const Value window = test.add_input(uniform(dtype(), {framing.length}, 0.5, 1));
    test.graph.add_output(
        build::inverse_stft(test.graph, build::stft(test.graph, x, window, framing), window, framing));
    EXPECT_TRUE(is_close(run_graph(device(), test).outputs[0], signal, usual_tolerance(dtype())));
  }
}

TEST_P(SignalTest, RepeatsFlipsAndPadding) {
  const auto built = [&](auto builder, auto... arguments) {
    GraphCase test;
    const Value x = test.add_input(make_tensor({dtype(), {1, 4, 1}}, {1, 2, 3, 4}));
    test.graph.add_output(builder(test.graph, x, 1, arguments...));
    return run_values(test);
  };
  EXPECT_THAT(built(build::flip), ElementsAre(4, 3, 2, 1));
  EXPECT_THAT(built(build::repeat_each, 2), ElementsAre(1, 1, 2, 2, 3, 3, 4, 4));
  EXPECT_THAT(built(build::pad_reflect, 3, 2), ElementsAre(4, 3, 2, 1, 2, 3, 4, 3, 2));
  EXPECT_THAT(built(build::pad_edge, 1, 2), ElementsAre(1, 1, 2, 3, 4, 4, 4));
}

}  // namespace
}  // namespace headrace::testing

#include <cmath>

#include "support/op_test.h"

namespace headrace::testing {
namespace {

struct Sizes {
  int64_t batch, heads, queries, keys, size;
};

class AttentionTest : public OpTest {
 protected:
  static Attention op(const Sizes& sizes, bool causal = false) {
    return {.scale = 1 / std::sqrt(static_cast<float>(sizes.size)), .causal = causal};
  }

  // Queries are doubled so that the softmax is far from uniform.
  Operands operands(const Sizes& sizes, std::optional<Operand> mask = {}) {
    const Shape keys{sizes.batch, sizes.keys, sizes.heads, sizes.size};
    return {normal({sizes.batch, sizes.queries, sizes.heads, sizes.size}, 0, 2), normal(keys), normal(keys),
            std::move(mask)};
  }

  static Shape mask_shape(const Sizes& sizes) { return {sizes.batch, sizes.heads, sizes.queries, sizes.keys}; }
};
HEADRACE_TEST_EVERY_FLOAT(AttentionTest);

TEST_P(AttentionTest, HeadSizesOfStableDiffusion) {
  for (const int64_t size : {40, 64, 80, 128, 160}) {
    const Sizes sizes{2, 2, 200, 333, size};
    check(op(sizes), operands(sizes));
  }
}

TEST_P(AttentionTest, WideHeadOfTheVae) {
  for (const Sizes sizes : {Sizes{1, 1, 256, 256, 512}, Sizes{2, 1, 99, 143, 512}}) check(op(sizes), operands(sizes));
}

TEST_P(AttentionTest, OtherHeadSizes) {
  for (const int64_t size : {1, 4, 8, 13, 16, 32, 48, 72, 96, 100, 192, 256, 264, 511}) {
    const Sizes sizes{1, 2, 19, 70, size};
    check(op(sizes), operands(sizes));
  }
}

TEST_P(AttentionTest, CrossAttentionToSeventySevenTokens) {
  for (const int64_t size : {40, 64, 80, 160}) {
    const Sizes sizes{2, 3, 260, 77, size};
    check(op(sizes), operands(sizes));
  }
}

TEST_P(AttentionTest, LengthsAroundTileEdges) {
  for (const Size2d lengths :
       {Size2d{1, 1}, {1, 257}, {129, 1}, {64, 64}, {63, 65}, {128, 128}, {193, 127}, {5, 2049}}) {
    const Sizes sizes{1, 2, lengths[0], lengths[1], 64};
    check(op(sizes), operands(sizes));
  }
}

TEST_P(AttentionTest, MoreTilesThanTheDeviceRunsAtOnce) {
  const Sizes sizes{3, 100, 20, 24, 40};
  check(op(sizes), operands(sizes));
}

TEST_P(AttentionTest, Causal) {
  for (const Sizes sizes : {Sizes{2, 3, 77, 77, 64}, Sizes{1, 2, 300, 300, 40}, Sizes{1, 1, 50, 200, 128},
                            Sizes{1, 1, 200, 50, 80}, Sizes{1, 1, 70, 70, 512}}) {
    check(op(sizes, /*causal=*/true), operands(sizes));
  }
}

TEST_P(AttentionTest, AdditiveMasks) {
  for (const Sizes sizes : {Sizes{2, 2, 70, 141, 64}, Sizes{1, 1, 33, 77, 512}}) {
    const Shape shape = mask_shape(sizes);
    check(op(sizes), operands(sizes, normal(shape)));
    check(op(sizes), operands(sizes, in_order(normal(shape), {0, 3, 2, 1})));
    check(op(sizes), operands(sizes, broadcast(normal({sizes.batch, 1, 1, sizes.keys}), shape)));
  }
}

TEST_P(AttentionTest, BoolMasks) {
  const Sizes sizes{2, 2, 70, 141, 40};
  const Shape shape = mask_shape(sizes);
  check(op(sizes), operands(sizes, uniform(DType::kBool, shape, 0, 2)));
  check(op(sizes), operands(sizes, broadcast(uniform(DType::kBool, {sizes.queries, sizes.keys}, 0, 2), shape)));
}

TEST_P(AttentionTest, QueriesThatSeeNoKeyOrOnlyLateOnes) {
  const Sizes sizes{1, 1, 20, 300, 64};
  for (const DType type : {DType::kBool, dtype()}) {
    const bool additive = type != DType::kBool;
    HostTensor mask{{type, mask_shape(sizes)}};
    for (int64_t i = 0; i < mask.type.elements(); ++i) {
      const bool hidden = i % sizes.keys < i / sizes.keys * 20;
      const double term = hidden ? -kInf : 0;
      mask.values.push_back(additive ? term : static_cast<double>(!hidden));
    }
    check(op(sizes), operands(sizes, mask));
  }
}

// Hosts hide keys with the lowest finite number, which overflows if a kernel scales it before subtracting the maximum.
TEST_P(AttentionTest, MaskOfTheLowestFiniteNumber) {
  const Sizes sizes{1, 2, 20, 300, 64};
  const double lowest = -(2 - epsilon(dtype())) * (dtype() == DType::kFloat16 ? 0x1p15 : 0x1p127);
  HostTensor row{{dtype(), {sizes.keys}}, std::vector<double>(sizes.keys)};
  std::fill_n(row.values.begin(), 200, lowest);
  check(op(sizes), operands(sizes, broadcast(row, mask_shape(sizes))));
}

TEST_P(AttentionTest, ScoresThatWouldOverflowAnExponential) {
  // Small whole numbers make the scores exact in float32, up to about 200.
  const auto whole = [&](const Shape& shape) {
    return make_tensor({dtype(), shape}, uniform(DType::kInt32, shape, -3, 4).values);
  };
  check(Attention{.scale = 2}, {whole({1, 40, 1, 64}), whole({1, 300, 1, 64}), normal({1, 300, 1, 64}), kAbsent});
}

TEST_P(AttentionTest, ScoresThatDriftOrLieFarBelowZero) {
  constexpr int64_t kKeys = 900;
  for (const int64_t size : {40, 64, 128}) {
    for (const auto [first, step] : {std::array{0, 1}, {0, -1}, {-200, 1}, {100, -16}}) {
      // The first channel adds this much to the scores of two queries in three, and nothing to the others'.
      Operands all = operands({1, 1, 35, kKeys, size});
      for (int64_t i = 0; i < 35; ++i) all[Attention::kQuery]->tensor.values[i * size] = i % 3 == 0 ? 0 : 8;
      for (int64_t i = 0; i < kKeys; ++i) {
        const int64_t stretch = i / 64;
        all[Attention::kKey]->tensor.values[i * size] = static_cast<double>(first + step * stretch);
      }
      check_kernel(Attention{.scale = 0.125F}, all, std::max(usual_tolerance(dtype()), 5e-5));
    }
  }
}

TEST_P(AttentionTest, ZeroAndNegativeScales) {
  for (const float scale : {0.0F, -0.125F}) check(Attention{.scale = scale}, operands({1, 2, 30, 77, 64}));
}

TEST_P(AttentionTest, HeadsOutermostInMemory) {
  const Sizes sizes{2, 3, 70, 90, 64};
  const auto heads_first = [&](int64_t length) { return in_order(normal({2, length, 3, 64}), {0, 2, 1, 3}); };
  check(op(sizes), {heads_first(70), heads_first(90), heads_first(90), kAbsent});
}

TEST_P(AttentionTest, NanStaysInItsQueryOrHead) {
  const Sizes sizes{2, 2, 40, 77, 40};
  const Shape keys{2, 77, 2, 40};
  check(op(sizes), {with_element(normal({2, 40, 2, 40}), 403, kNan), normal(keys), normal(keys), kAbsent});
  // The first key of the second image lies just past the last of the first.
  const int64_t first = element_count(keys) / 2;
  check(op(sizes), {normal({2, 40, 2, 40}), with_element(normal(keys), first, kNan),
                    with_element(normal(keys), first, kNan), kAbsent});
}

}  // namespace
}  // namespace headrace::testing

// Reaches each CUDA attention kernel by name. attention_test.cpp covers the op's meaning.
#include <cmath>

#include "support/large_test.h"

namespace headrace::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::StartsWith;

struct Sizes {
  int64_t heads, queries, keys, size;
};

class CudaAttentionTest : public LargeTest {
 protected:
  static Attention op(const Sizes& sizes) { return {.scale = 1 / std::sqrt(static_cast<float>(sizes.size))}; }

  Operands operands(const Sizes& sizes, double value_mean = 0) {
    const Shape keys{1, sizes.keys, sizes.heads, sizes.size};
    return {normal({1, sizes.queries, sizes.heads, sizes.size}, 0, 2), normal(keys), normal(keys, value_mean), kAbsent};
  }

  // A mask keeps a problem from the Hopper kernel.
  Operands masked_operands(const Sizes& sizes) {
    Operands all = operands(sizes);
    all[Attention::kMask] = broadcast(normal({sizes.keys}), {1, sizes.heads, sizes.queries, sizes.keys});
    return all;
  }

  bool has_wgmma() const { return dtype() != DType::kFloat32 && backend().description().ends_with("(sm_90a)"); }
};
HEADRACE_TEST_ON(CudaAttentionTest, {"cuda"}, {kComputeFloats.begin(), kComputeFloats.end()});

TEST_P(CudaAttentionTest, EveryMmaTiling) {
  const auto head_sizes =
      dtype() == DType::kFloat32 ? std::vector{40, 64, 80, 160, 512} : std::vector{40, 64, 80, 128, 160, 512};
  for (const int size : head_sizes) {
    const Sizes sizes{2, 135, 150, size};
    const std::string kernel = check(op(sizes), masked_operands(sizes));
    EXPECT_THAT(kernel, StartsWith("attention_mma_"));
    EXPECT_THAT(kernel, EndsWith("x" + std::to_string(size)));
  }
}

TEST_P(CudaAttentionTest, PlainProblemsTakeWiderMmaTiles) {
  if (has_wgmma() || dtype() == DType::kFloat32) GTEST_SKIP() << "This needs the sm_80 path and a 16-bit type.";
  for (const auto& [size, tiling] : {std::pair(40, "128x80x40"), {64, "128x128x64"}, {128, "128x64x128"}}) {
    const Sizes sizes{2, 135, 300, size};
    EXPECT_EQ(check(op(sizes), operands(sizes)), std::string("attention_mma_") + tiling);
  }
}

// With this many heads a block takes several jobs, and the wider tilings need fewer rounds, on 114 SMs as on 132.
TEST_P(CudaAttentionTest, EveryWgmmaTiling) {
  if (!has_wgmma()) GTEST_SKIP() << "This needs Hopper and a 16-bit type.";
  const std::pair<Sizes, std::string> cases[] = {
      {{140, 193, 77, 40}, "256x80x40"}, {{2, 200, 500, 40}, "192x128x40"},   {{220, 193, 250, 40}, "256x128x40"},
      {{140, 130, 77, 64}, "192x80x64"}, {{2, 200, 500, 64}, "128x128x64"},   {{140, 130, 250, 64}, "192x128x64"},
      {{140, 20, 150, 80}, "128x80x80"}, {{140, 20, 250, 80}, "128x128x80"},  {{140, 20, 130, 128}, "128x128x128"},
      {{2, 100, 300, 160}, "64x64x160"}, {{140, 65, 150, 160}, "128x80x160"}, {{140, 5, 40, 512}, "64x32x512"},
  };
  for (const auto& [sizes, tiling] : cases) {
    SCOPED_TRACE(tiling);
    EXPECT_THAT(check_graph(single_op_case(op(sizes), operands(sizes)), usual_tolerance(dtype())),
                ElementsAre("attention_wgmma_" + tiling));
  }
}

// The tensor cores truncate their sums. Left to them, a float32 sum of this many values of one sign would drift.
TEST_P(CudaAttentionTest, LongSumsDoNotDrift) {
  const Sizes sizes{1, 8, 16384, 40};
  check_kernel(op(sizes), operands(sizes, /*value_mean=*/4));
}

TEST_P(CudaAttentionTest, InfiniteValueGivesInfiniteResults) {
  const Sizes sizes{1, 20, 150, 64};
  Operands all = operands(sizes);
  all[Attention::kValue] = with_element(normal({1, sizes.keys, 1, sizes.size}), 1000, kInf);
  // A small scale keeps every weight from rounding to zero, whose product with infinity is NaN.
  check(Attention{.scale = 0.01F}, all);
}

class PastTwoBillionQueryElements : public CudaAttentionTest {};
HEADRACE_TEST_ON(PastTwoBillionQueryElements, {"cuda"}, {DType::kFloat16});

TEST_P(PastTwoBillionQueryElements, BothKernels) {
  const Sizes sizes{2, 75, 20, 64};
  check_periodic(op(sizes), operands(sizes), 1);
  // The Hopper kernel takes only positive scales.
  check_periodic(Attention{.scale = -0.125F}, operands(sizes), 1);
}

}  // namespace
}  // namespace headrace::testing

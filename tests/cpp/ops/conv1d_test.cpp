#include "support/op_test.h"

namespace headrace::testing {
namespace {

using ::testing::StartsWith;

struct Sizes {
  int64_t batch, length, in, out, taps;
};

class Conv1dTest : public OpTest {
 protected:
  Operands plain(const Conv1d& op, const Sizes& sizes) {
    Operands operands(Conv1d::kOperandCount);
    operands[Conv1d::kX] = normal({sizes.batch, sizes.length, sizes.in});
    const HostTensor weight = unit_weight({sizes.out, sizes.in / op.groups, sizes.taps});
    operands[Conv1d::kWeight] = as_weight(op.transposed ? in_order(weight, {1, 0, 2}) : Operand(weight));
    operands[Conv1d::kBias] = normal({sizes.out});
    return operands;
  }

  // With every operand of the prologue and the epilogue.
  Operands fused(const Conv1d& op, const Sizes& sizes) {
    Operands operands = plain(op, sizes);
    std::vector<const TensorType*> types;
    for (const auto& operand : operands) types.push_back(operand ? &operand->tensor.type : nullptr);
    const Shape result = op.infer(types).shape;
    operands[Conv1d::kFactors] = normal({sizes.batch, 3, sizes.in});
    operands[Conv1d::kFrequency] = normal({sizes.in});
    operands[Conv1d::kAmplitude] = normal({sizes.in});
    operands[Conv1d::kResidual] = normal(result);
    operands[Conv1d::kAddend] = normal(result);
    return operands;
  }

  static Conv1d same_length(int64_t taps, int64_t dilation = 1) {
    return {.dilation = dilation, .pad_before = taps / 2 * dilation, .pad_after = (taps - 1) / 2 * dilation};
  }

  // The kernel's name is given for the CPU and for CUDA. Vulkan has only its product, and a plain kernel for groups.
  void expect(const std::string& kernel, const std::string& on_cpu, std::string on_gpu) {
    if (GetParam().device == "vulkan" && on_gpu != "plain") on_gpu = "fma";
    EXPECT_THAT(kernel, StartsWith("conv1d_" + (GetParam().device == "cpu" ? on_cpu : on_gpu)));
  }
};
HEADRACE_TEST_EVERY_BACKEND(Conv1dTest);

TEST_P(Conv1dTest, EveryNumberOfTaps) {
  for (int64_t taps = 2; taps <= 12; ++taps) {
    const Conv1d op = same_length(taps);
    expect(check(op, plain(op, {1, 131, 32, 24, taps})), "winograd", "mma");
  }
}

TEST_P(Conv1dTest, DilatedAndLong) {
  for (const auto& [taps, dilation] : {std::pair{3, 1}, {3, 5}, {5, 6}, {7, 12}, {11, 3}, {11, 5}}) {
    const Conv1d op = same_length(taps, dilation);
    expect(check(op, fused(op, {1, 1103, 32, 32, taps})), "winograd_shared", "mma");
  }
}

TEST_P(Conv1dTest, ManyChannels) {
  expect(check(same_length(3), fused(same_length(3), {1, 77, 514, 200, 3})), "winograd", "mma");
  expect(check(same_length(7), fused(same_length(7), {2, 301, 136, 72, 7})), "winograd_shared", "mma");
  expect(check(Conv1d{}, fused({}, {1, 50, 1090, 330, 1})), "direct", "mma");
  expect(check(Conv1d{}, fused({}, {2, 700, 22, 300, 1})), "direct_shared", "mma");
}

TEST_P(Conv1dTest, LongEnoughForEveryTileOfAGpu) {
  const Conv1d op = same_length(3, 2);
  expect(check(op, fused(op, {2, 13'001, 18, 5, 3})), "direct_shared", "mma_128x32");
  expect(check(op, fused(op, {1, 6501, 20, 68, 3})), "winograd_shared", "mma_64x64");
  expect(check(op, fused(op, {1, 3301, 132, 68, 3})), "winograd_shared", "mma_32x64_deep");
  expect(check(op, fused(op, {1, 301, 132, 68, 3})), "winograd", "mma_32x32_deep");
}

TEST_P(Conv1dTest, DeepSumsKeepTheirPrecisionUnlessTf32IsAllowed) {
  Conv1d op = same_length(11);
  const Operands operands = plain(op, {1, 100, 256, 64, 11});
  check(op, operands, 4e-6);
  op.allow_tf32 = true;
  check(op, operands, 0x1p-10);
}

TEST_P(Conv1dTest, EachFusedStepAlone) {
  const Sizes sizes{2, 45, 19, 21, 3};
  const Operands all = fused(same_length(3), sizes);
  for (const std::vector<size_t>& kept : std::vector<std::vector<size_t>>{
           {}, {Conv1d::kFactors}, {Conv1d::kFrequency, Conv1d::kAmplitude}, {Conv1d::kResidual}, {Conv1d::kAddend}}) {
    Operands operands{all[Conv1d::kX], all[Conv1d::kWeight]};
    operands.resize(Conv1d::kOperandCount);
    for (const size_t operand : kept) operands[operand] = all[operand];
    check(same_length(3), operands);
  }
  for (const Activation activation : kActivations) {
    check(Conv1d{.pad_before = 2, .negative_slope = 0.1F, .activation = activation, .scale = 0.7F}, all);
  }
}

TEST_P(Conv1dTest, KokorosStftAndItsInverse) {
  expect(check(Conv1d{.stride = 5}, plain({}, {1, 3000, 1, 22, 20})), "direct", "mma");
  const Conv1d inverse{.stride = 5, .transposed = true};
  expect(check(inverse, plain(inverse, {1, 600, 22, 1, 20})), "direct", "mma");
}

TEST_P(Conv1dTest, SnakeOfLargeAngles) {
  Operands operands = fused({}, {1, 64, 16, 16, 1});
  operands[Conv1d::kFrequency] = normal({16}, 0, 10);
  check(Conv1d{}, operands);
}

TEST_P(Conv1dTest, StridedAndThin) {
  const Conv1d source{.stride = 6, .pad_before = 3, .pad_after = 3};
  expect(check(source, fused(source, {2, 601, 22, 70, 12})), "direct", "mma");
  const Conv1d halving{.stride = 2, .pad_before = 1, .pad_after = 1};
  check(halving, fused(halving, {1, 91, 1, 1, 3}));
  check(Conv1d{.stride = 160}, plain({}, {1, 2000, 1, 42, 400}));
  const Conv1d last{.pad_before = 3, .pad_after = 3, .negative_slope = 0.01F, .activation = Activation::kSilu};
  expect(check(last, plain(last, {2, 2001, 32, 1, 7})), "single", "mma");
}

TEST_P(Conv1dTest, ShorterThanItsPadding) {
  for (const int64_t length : {1, 2, 7}) check(same_length(11, 5), fused(same_length(11, 5), {2, length, 16, 16, 11}));
  check(Conv1d{.pad_before = 300, .pad_after = 700}, plain({}, {1, 5, 16, 16, 3}));
  check(same_length(3, 700), plain({}, {1, 2000, 16, 16, 3}));
}

TEST_P(Conv1dTest, Transposed) {
  for (const auto& [stride, taps] : {std::pair{2, 4}, {6, 12}, {10, 20}, {3, 7}}) {
    const int64_t pad = (taps - stride) / 2;
    const Conv1d op{.stride = stride, .pad_before = pad, .pad_after = pad, .transposed = true, .negative_slope = 0.1F};
    expect(check(op, fused(op, {2, 67, 40, 70, taps})), "winograd", "mma");
  }
  const Conv1d long_one{.stride = 4, .pad_before = 2, .pad_after = 2, .transposed = true};
  expect(check(long_one, plain(long_one, {1, 900, 64, 32, 8})), "winograd_shared", "mma");
}

TEST_P(Conv1dTest, TransposedWithOddGeometry) {
  for (Conv1d op : {Conv1d{.stride = 5},
                    {.stride = 1},
                    {.stride = 7, .pad_after = -4},
                    {.stride = 2, .dilation = 3},
                    {.stride = 4, .dilation = 2, .pad_before = 9, .pad_after = 1}}) {
    op.transposed = true;
    check(op, fused(op, {1, 30, 22, 1, 5}));
    check(op, fused(op, {1, 30, 16, 16, 1}));
  }
}

TEST_P(Conv1dTest, Groups) {
  Conv1d op = same_length(3, 9);
  op.groups = 70;
  expect(check(op, fused(op, {2, 150, 70, 70, 3})), "depthwise", "plain");
  const Conv1d doubling{.stride = 2, .pad_before = 1, .groups = 70, .transposed = true, .negative_slope = 0.2F};
  expect(check(doubling, fused(doubling, {1, 150, 70, 70, 3})), "depthwise", "plain");
  for (const bool transposed : {false, true}) {
    const Conv1d grouped{.stride = transposed ? 2 : 1, .groups = 3, .transposed = transposed};
    check(grouped, fused(grouped, {2, 700, 48, 60, 5}));
    check(grouped, fused(grouped, {1, 20, 3, 6, 4}));
  }
}

TEST_P(Conv1dTest, WeightsInAnyOrder) {
  for (const Axes& order : {Axes{2, 1, 0}, {0, 2, 1}, {2, 0, 1}}) {
    Operands operands = plain({}, {1, 60, 40, 72, 5});
    operands[Conv1d::kWeight] = as_weight(in_order(operands[Conv1d::kWeight]->tensor, order));
    check(same_length(5), operands);
  }
}

}  // namespace
}  // namespace headrace::testing

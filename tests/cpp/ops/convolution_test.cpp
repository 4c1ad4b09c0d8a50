#include "support/op_test.h"

namespace headrace::testing {
namespace {

constexpr Conv2d kSame{.pad_before = {1, 1}, .pad_after = {1, 1}};
constexpr Conv2d kUpsampling{.pad_before = {1, 1}, .pad_after = {1, 1}, .upsample = true};
constexpr Conv2d kHalving{.stride = {2, 2}, .pad_before = {1, 1}, .pad_after = {1, 1}};

class ConvolutionTest : public OpTest {
 protected:
  // With a bias.
  Operands operands(const Shape& x, const Shape& weight) {
    return {normal(x), as_weight(unit_weight(weight)), as_weight(normal({weight[0]})), kAbsent, kAbsent};
  }

  Operands fully_fused(const Conv2d& op, const Shape& x, const Shape& weight) {
    Operands all = operands(x, weight);
    all[Conv2d::kResidual] = normal(expected_result(op, all).type.shape);
    all[Conv2d::kShift] = normal({x[0] - op.frame_taps + 1, weight[0]});
    return all;
  }

  void check_3x3(const Conv2d& op, const Shape& x, int64_t out) { check(op, operands(x, {out, x[3], 3, 3})); }
};
HEADRACE_TEST_EVERY_FLOAT(ConvolutionTest);

TEST_P(ConvolutionTest, ChannelsOfTheUNet) {
  check_3x3(kSame, {2, 8, 8, 320}, 320);
  check_3x3(kSame, {1, 5, 7, 1280}, 64);
}

TEST_P(ConvolutionTest, ChannelsOfTheVae) {
  check_3x3(kSame, {1, 33, 37, 128}, 128);
  check_3x3(kSame, {1, 9, 18, 128}, 256);
}

TEST_P(ConvolutionTest, FirstAndLastLayers) {
  for (const int64_t in : {3, 4, 9}) check_3x3(kSame, {2, 17, 23, in}, in == 3 ? 128 : 320);
  for (const int64_t out : {3, 4, 8}) check_3x3(kSame, {2, 17, 23, out == 4 ? 320 : 128}, out);
}

TEST_P(ConvolutionTest, ImagesAroundTileEdges) {
  for (const Size2d size : {Size2d{1, 1}, {1, 131}, {67, 1}, {2, 3}, {16, 16}, {15, 17}, {4, 64}, {3, 257}}) {
    check_3x3(kSame, {3, size[0], size[1], 64}, 32);
  }
}

TEST_P(ConvolutionTest, MoreTilesThanTheDeviceRunsAtOnce) { check_3x3(kSame, {2, 130, 150, 8}, 8); }

TEST_P(ConvolutionTest, AwkwardChannels) {
  for (const Size2d channels : {Size2d{1, 1}, {5, 7}, {24, 40}, {72, 136}, {33, 65}}) {
    check_3x3(kSame, {2, 7, 9, channels[0]}, channels[1]);
  }
}

TEST_P(ConvolutionTest, Downsampling) {
  check_3x3(kHalving, {2, 16, 16, 64}, 64);
  check_3x3(kHalving, {2, 17, 13, 128}, 72);
  // The VAE's encoder pads only after.
  check_3x3({.stride = {2, 2}, .pad_after = {1, 1}}, {1, 18, 21, 128}, 128);
}

TEST_P(ConvolutionTest, FoldedUpsampling) {
  check_3x3(kUpsampling, {2, 8, 8, 128}, 128);
  check_3x3(kUpsampling, {1, 9, 19, 64}, 72);
  check_3x3(kUpsampling, {2, 1, 1, 64}, 64);
  check_3x3(kUpsampling, {2, 3, 5, 5}, 7);
}

TEST_P(ConvolutionTest, FramesOfAVideo) {
  Conv2d op = kSame;
  op.frame_taps = 3;
  check(op, fully_fused(op, {6, 9, 11, 64}, {96, 64, 9, 3}));
  check(op, operands({3, 5, 7, 264}, {32, 264, 9, 3}));  // Few pixels, so the depth is split.
  check(op, operands({4, 17, 23, 12}, {40, 12, 9, 3}));
  check(op, operands({4, 17, 23, 48}, {12, 48, 9, 3}));
}

TEST_P(ConvolutionTest, OtherWindowsInTime) {
  check(Conv2d{.frame_taps = 3}, operands({5, 9, 11, 64}, {128, 64, 3, 1}));
  // The weight has the shape of a 2D 3x3 one.
  check(Conv2d{.pad_before = {1, 1}, .pad_after = {1, 1}, .frame_taps = 3}, operands({4, 6, 8, 64}, {64, 64, 3, 3}));
  check(Conv2d{.stride = {2, 2}, .pad_after = {1, 0}, .frame_taps = 2}, operands({3, 9, 8, 5}, {7, 5, 4, 2}));
  check(Conv2d{.groups = 2, .frame_taps = 2}, operands({3, 6, 7, 16}, {8, 8, 6, 3}));
  check(Conv2d{.groups = 16, .frame_taps = 2}, operands({3, 6, 7, 16}, {16, 1, 6, 3}));
}

TEST_P(ConvolutionTest, OtherWindows) {
  check(Conv2d{.stride = {2, 2}, .pad_before = {3, 3}, .pad_after = {3, 3}}, operands({1, 30, 27, 3}, {64, 3, 7, 7}));
  check(Conv2d{.stride = {16, 16}}, operands({2, 48, 32, 3}, {96, 3, 16, 16}));
  check(Conv2d{.dilation = {2, 3}, .pad_before = {2, 3}, .pad_after = {2, 3}},
        operands({1, 11, 13, 64}, {24, 64, 3, 3}));
  check(Conv2d{.stride = {1, 3}, .pad_before = {0, 2}, .pad_after = {1, 0}}, operands({2, 6, 20, 16}, {8, 16, 2, 5}));
  check(Conv2d{}, operands({2, 9, 10, 64}, {64, 64, 3, 3}));
  check(Conv2d{.pad_before = {4, 4}, .pad_after = {4, 4}}, operands({1, 3, 4, 64}, {16, 64, 3, 3}));
}

TEST_P(ConvolutionTest, OneTap) {
  check(Conv2d{}, operands({2, 9, 11, 64}, {96, 64, 1, 1}));
  check(Conv2d{}, operands({1, 9, 11, 4}, {4, 4, 1, 1}));
  check(Conv2d{.stride = {2, 2}}, operands({2, 9, 12, 64}, {128, 64, 1, 1}));
}

TEST_P(ConvolutionTest, Groups) {
  Conv2d op = kSame;
  for (const Shape& weight : {Shape{32, 32, 3, 3}, Shape{12, 16, 3, 3}, Shape{64, 1, 3, 3}, Shape{128, 1, 3, 3}}) {
    op.groups = 64 / weight[1];
    check(op, fully_fused(op, {2, 7, 9, 64}, weight));
  }
}

TEST_P(ConvolutionTest, ChannelsLastWeights) {
  for (const Conv2d& op : {kSame, kUpsampling, kHalving}) {
    for (const int64_t in : {4, 128}) {
      check(op, {normal({2, 9, 10, in}), as_weight(in_order(unit_weight({64, in, 3, 3}), {0, 2, 3, 1})), kAbsent,
                 kAbsent, kAbsent});
    }
  }
}

TEST_P(ConvolutionTest, BiasShiftAndResidual) {
  for (const Conv2d& op : {kSame, kUpsampling, kHalving}) {
    check(op, fully_fused(op, {3, 7, 9, 64}, {64, 64, 3, 3}));
    check(op, fully_fused(op, {2, 5, 4, 6}, {10, 6, 3, 3}));
  }
  // Few pixels and many channels, where a back end may split the sum.
  check(kSame, fully_fused(kSame, {2, 4, 4, 640}, {128, 640, 3, 3}));
  for (const size_t left_out : {Conv2d::kBias, Conv2d::kShift, Conv2d::kResidual}) {
    Operands some = fully_fused(kSame, {2, 12, 13, 64}, {72, 64, 3, 3});
    some[left_out].reset();
    check(kSame, some);
  }
}

TEST_P(ConvolutionTest, Activations) {
  Conv2d op = kSame;
  for (const Activation activation : kActivations) {
    op.activation = activation;
    check(op, fully_fused(op, {2, 9, 10, 64}, {64, 64, 3, 3}));
  }
}

// Winograd's transform may spread a NaN over its tile, so here the NaNs fill the whole first image.
TEST_P(ConvolutionTest, NanPassesReluAndStaysInItsImage) {
  Conv2d op = kSame;
  op.activation = Activation::kRelu;
  HostTensor x = normal({2, 9, 10, 64});
  for (int64_t pixel = 0; pixel < 90; ++pixel) x.values[pixel * 64 + 5] = kNan;
  check(op, {x, as_weight(unit_weight({64, 64, 3, 3})), kAbsent, kAbsent, kAbsent});
}

class Tf32ConvolutionTest : public ConvolutionTest {};
HEADRACE_TEST_EVERY_BACKEND(Tf32ConvolutionTest);

// TF32 has the precision of float16.
TEST_P(Tf32ConvolutionTest, StaysWithinThePrecisionOfTf32) {
  for (Conv2d op : {kSame, kUpsampling, kHalving}) {
    op.allow_tf32 = true;
    check(op, fully_fused(op, {2, 9, 11, 64}, {72, 64, 3, 3}), epsilon(DType::kFloat16));
  }
}

}  // namespace
}  // namespace headrace::testing

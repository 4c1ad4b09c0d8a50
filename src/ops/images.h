// Ops on channels-last images, [batch, height, width, channels], of a compute float dtype.
#pragma once

#include <array>

#include "ops/op_base.h"

namespace headrace {

// Height, then width.
using Size2d = std::array<int64_t, 2>;

// x [batch, h, w, in], weight [out, in / groups, taps_h, taps_w], bias [out]?, shift [batch, out]?, residual?
//   -> activation(conv(x) + bias + shift) + residual, [batch, out_h, out_w, out]
// The weight is read where the host keeps it, with any strides: row-major as a rule, channels-last at times.
struct Conv2d : RowOp {
  static constexpr std::string_view kName = "conv2d";
  enum Operand : size_t { kX, kWeight, kBias, kShift, kResidual };
  Size2d stride{1, 1}, dilation{1, 1}, pad_before{0, 0}, pad_after{0, 0};
  int64_t groups = 1;
  // Each pixel of x is first repeated 2x2. Set only with 3x3 taps, stride, dilation and padding of 1, and one group,
  // where the whole equals four 2x2 convolutions on x: 4/9 of the arithmetic.
  bool upsample = false;
  Activation activation = Activation::kNone;
  bool allow_tf32 = false;
  // Above 1 this is a 3D convolution whose frames are the images: result image i reads x's images i to
  // i + frame_taps - 1, and the weight is [out, in / groups, frame_taps * taps_h, taps_w].
  int64_t frame_taps = 1;

  auto fields() const {
    return std::tie(stride, dilation, pad_before, pad_after, groups, upsample, activation, allow_tf32, frame_taps);
  }
  TensorType infer(OperandTypes operands) const;
  // Of one frame.
  Size2d taps(const Shape& weight) const { return {weight[2] / frame_taps, weight[3]}; }
  bool can_upsample(const Shape& weight) const;
  static bool needs_rows(size_t operand) { return operand != kWeight; }
  static bool may_overwrite(size_t operand) { return operand == kResidual; }
};

// x -> [batch, size[0], size[1], channels]
// On each axis, output i is input min(floor(float(i) * step), last), computed in float32 as PyTorch does.
struct ResizeNearest : RowOp {
  static constexpr std::string_view kName = "resize_nearest";
  Size2d size{1, 1};
  std::array<float, 2> step{1, 1};

  auto fields() const { return std::tie(size, step); }
  TensorType infer(OperandTypes operands) const;
};

// x -> the maximum or mean of each window. The maximum ignores padding and passes NaN on; the mean counts it as zeros.
struct Pool2d : RowOp {
  static constexpr std::string_view kName = "pool2d";
  enum class Kind : uint8_t { kMax, kMean };
  Kind kind = Kind::kMax;
  Size2d window{1, 1}, stride{1, 1}, pad{0, 0};

  auto fields() const { return std::tie(kind, window, stride, pad); }
  TensorType infer(OperandTypes operands) const;
};

}  // namespace headrace

#include "ops/images.h"

#include "ops/require.h"

namespace headrace {
namespace {

int64_t window_count(const Require& require, int64_t padded_length, int64_t reach, int64_t stride) {
  require.that(stride >= 1 && reach >= 1, "strides and windows must be positive");
  require.that(padded_length >= reach, "the window is larger than the padded image");
  return (padded_length - reach) / stride + 1;
}

}  // namespace

bool Conv2d::can_upsample(const Shape& weight) const {
  constexpr Size2d kOnes{1, 1};
  return weight[2] == 3 && weight[3] == 3 && stride == kOnes && dilation == kOnes && pad_before == kOnes &&
         pad_after == kOnes && groups == 1 && frame_taps == 1;
}

TensorType Conv2d::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(5);
  const TensorType& x = require.floats(kX, 4);
  const TensorType& weight = require.rank(kWeight, 4);
  const int64_t channels = weight.shape[0];
  require.that(weight.dtype == x.dtype, "the weight must have x's dtype");
  require.that(groups >= 1 && channels % groups == 0 && weight.shape[1] * groups == x.shape[3],
               "the channels do not match the weight and the groups");
  require.that(!upsample || can_upsample(weight.shape), "only a plain 3x3 convolution can upsample");
  require.that(frame_taps >= 1 && weight.shape[2] % frame_taps == 0, "the weight does not divide into frames");
  TensorType result{x.dtype, {window_count(require, x.shape[0], frame_taps, 1), 0, 0, channels}};
  for (size_t i = 0; i < 2; ++i) {
    require.that(pad_before[i] >= 0 && pad_after[i] >= 0 && dilation[i] >= 1, "bad padding or dilation");
    const int64_t padded = x.shape[1 + i] * (upsample ? 2 : 1) + pad_before[i] + pad_after[i];
    result.shape[1 + i] = window_count(require, padded, (taps(weight.shape)[i] - 1) * dilation[i] + 1, stride[i]);
  }
  require.type_if_present(kBias, {x.dtype, {channels}});
  require.type_if_present(kShift, {x.dtype, {result.shape[0], channels}});
  require.type_if_present(kResidual, result);
  return result;
}

TensorType ResizeNearest::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  const TensorType& x = require.floats(0, 4);
  require.that(step[0] > 0 && step[1] > 0, "steps must be positive");
  return {x.dtype, {x.shape[0], size[0], size[1], x.shape[3]}};
}

TensorType Pool2d::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.count(1);
  TensorType result = require.floats(0, 4);
  for (size_t i = 0; i < 2; ++i) {
    require.that(pad[i] >= 0 && 2 * pad[i] <= window[i], "padding can be at most half the window");
    result.shape[1 + i] = window_count(require, result.shape[1 + i] + 2 * pad[i], window[i], stride[i]);
  }
  return result;
}

}  // namespace headrace

// Any Conv1d as plain convolutions, one for each phase, that read the same windows of x.
//
// A transposed convolution has one phase for each remainder of its stride. Any other has a single phase.
#pragma once

#include "ops/signals.h"

namespace headrace {

struct Conv1dPhases {
  // Tap j of window w reads position w * stride + j * dilation - pad of x.
  int64_t windows = 1, taps = 1, stride = 1, dilation = 1, pad = 0;
  // Phase p of window w is position w * count + p - crop of the result, if there is one.
  int64_t count = 1, crop = 0;

  Conv1dPhases(const Conv1d& op, int64_t weight_taps, int64_t result_length)
      : windows(result_length),
        taps(weight_taps),
        stride(op.stride),
        dilation(op.dilation),
        pad(op.pad_before),
        weight_taps_(weight_taps) {
    if (!op.transposed) return;
    weight_dilation_ = op.dilation;
    count = op.stride;
    crop = op.pad_before % count;
    windows = ceil_div(result_length + crop, count);
    taps = ceil_div((weight_taps - 1) * op.dilation + 1, count);
    stride = dilation = 1;
    pad = taps - 1 - op.pad_before / count;
  }

  // The weight's tap that a phase applies at `tap`, or -1 where it applies zero.
  constexpr int64_t weight_tap(int64_t phase, int64_t tap) const {
    if (tap >= taps) return -1;
    if (weight_dilation_ == 0) return tap;
    const int64_t distance = phase + (taps - 1 - tap) * count;
    if (weight_dilation_ == 1) return distance < weight_taps_ ? distance : -1;
    return distance % weight_dilation_ == 0 && distance < weight_taps_ * weight_dilation_ ? distance / weight_dilation_
                                                                                          : -1;
  }

 private:
  int64_t weight_taps_;
  int64_t weight_dilation_ = 0;  // Zero unless transposed.
};

}  // namespace headrace

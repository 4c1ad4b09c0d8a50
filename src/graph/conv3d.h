// A 3D convolution, built from Conv2d ops whose images are the frames.
#pragma once

#include "graph/graph.h"

namespace headrace::build {

// How a window moves in time.
struct FrameWindow {
  int64_t stride = 1, dilation = 1, pad_before = 0, pad_after = 0;
};

// x [batch, in, frames, height, width], weight [out, in / groups, taps_t, taps_h, taps_w], bias [out] or kNoValue.
// `conv` describes the other two axes. Padding that x was just given is taken over, so the padded clip is not stored.
Value conv3d(Graph& graph, Value x, Value weight, Value bias, FrameWindow window, Conv2d conv);

}  // namespace headrace::build

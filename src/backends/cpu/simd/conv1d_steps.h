// The steps of a 1D convolution before and after its products. Each works on many channels at once.
//
// Winograd's F(m, r) with m + r = 9 evaluates 8 inputs, and r taps, at the points 0, 1, -1, 2, -2, 1/2, -1/2 and
// infinity. The 8 products, one in each "plane", transform back to a tile of m results. Longer filters are cut into
// segments of r taps, which add up within the planes. The direct method is the form with one plane and m = r = 1.
#pragma once

#include <array>

#include "backends/cpu/simd/winograd_transforms.h"
#include "ops/op_base.h"

namespace headrace::cpu {

struct Conv1dForm {
  static constexpr int64_t kPoints = 8;
  static constexpr int64_t kLongestSegment = 5;
  int64_t segment_taps = 1, segments = 1;
  int64_t stride = 1, dilation = 1;  // Only the direct method takes a stride.

  bool is_direct() const { return segment_taps == 1; }
  int64_t planes() const { return is_direct() ? 1 : kPoints; }
  int64_t tile() const { return planes() + 1 - segment_taps; }
  // A tile's windows lie `dilation` apart, so that many tiles interleave.
  int64_t interleaved() const { return is_direct() ? 1 : dilation; }
  int64_t first_window(int64_t index) const { return index + index / interleaved() * interleaved() * (tile() - 1); }
  // The rows of x that the first `tiles` read.
  int64_t rows_read(int64_t tiles) const {
    return first_window(tiles - 1) * stride + ((segments - 1) * segment_taps + planes() - 1) * dilation + 1;
  }
};

// Conv1d's steps on x, for at most kMostChannels. Each pointer is to the first channel, and may be null as in the op.
struct Prologue {
  static constexpr int64_t kMostChannels = 256;
  Source mean, factor, offset, frequency, amplitude;
  float negative_slope = 1;
};

// Writes x's rows after the prologue, padded and padded(x.columns) apart.
void stage_rows(const Prologue& prologue, const Matrix& x, float* to);

// From staged rows, writes a row [segments, channels] for each tile in each plane. Up to kPadFloats after a row are
// overwritten too.
void transform_windows(const Conv1dForm& form, const float* staged, int64_t channels, int64_t tiles, Planes to,
                       int64_t row_stride);

// One segment of the weight. Each tap is a padded row of output channels for each input channel, or null for zeros.
struct SegmentTaps {
  std::array<const float*, Conv1dForm::kLongestSegment> taps{};
  int64_t channel_stride = 0;
};

// Writes a panel [channels, columns] in each plane.
void transform_segment(const Conv1dForm& form, const SegmentTaps& from, int64_t channels, int64_t columns, Planes to);

// Conv1d's steps on its sums. Each pointer is to the first column at position 0.
struct Conv1dEpilogue {
  int64_t columns = 1;
  // Window w is position first_position + w * position_step, and is dropped unless that is from 0 to length - 1.
  int64_t first_position = 0, position_step = 1, length = 1;
  Source bias;
  Activation activation = Activation::kNone;
  const float *residual = nullptr, *addend = nullptr;
  float scale = 1;
  float* result = nullptr;
  int64_t residual_stride = 0, addend_stride = 0, result_stride = 0;
};

// Reads a panel [tiles, columns] in each plane.
void finish_tiles(const Conv1dForm& form, Planes sums, int64_t tiles, const Conv1dEpilogue& epilogue);

}  // namespace headrace::cpu

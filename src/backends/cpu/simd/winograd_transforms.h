// The three transforms of Winograd's F(m x m, 3x3), for m of 2 or 4. Each works on many channels at once.
//
// A patch of (m + 2)^2 pixels, and the 3x3 taps, each become that many "planes". Multiplied plane by plane, they
// transform back to an m x m tile of the convolution.
#pragma once

#include <array>

#include "backends/cpu/matrix.h"

namespace headrace::cpu {

struct WinogradForm {
  static constexpr int64_t kLargestPatch = 6;
  int64_t tile = 4;
  // A patch of an image whose pixels are doubled reads a, b, b, c, c, d along each axis. As a polynomial, that makes
  // its transform at the point -1 zero, so a row and a column of planes are left out.
  bool upsample = false;

  constexpr int64_t patch() const { return tile + 2; }
  constexpr int64_t points() const { return patch() - (upsample ? 1 : 0); }
  constexpr int64_t planes() const { return points() * points(); }
};

// Plane p starts at data + p * stride.
struct Planes {
  float* data = nullptr;
  int64_t stride = 0;
};

// The patch's pixels, row by row; null ones are padding.
using Patch = std::array<Source, WinogradForm::kLargestPatch * WinogradForm::kLargestPatch>;

// Writes `channels` of the patch as a padded row in each plane.
void transform_patch(WinogradForm form, const Patch& patch, Range channels, Planes to);

// Weights as padded rows of output channels: one row for each input channel and tap.
struct TapRows {
  const float* data = nullptr;
  int64_t channel_stride = 0, tap_stride = 0;
};

// Writes a panel [channels, columns] in each plane.
void transform_taps(WinogradForm form, const TapRows& taps, int64_t channels, int64_t columns, Planes to);

// Reads a padded row of `columns` in each plane, and writes the tile as [tile, tile, kPanelColumns].
void transform_sums(WinogradForm form, Planes from, int64_t columns, float* tile);

}  // namespace headrace::cpu

// Each transform is one rule applied down the columns and then along the rows. The points are 0, 1, -1, then 2 and -2
// for the larger tile, and infinity.
#include "backends/cpu/simd/winograd_transforms.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/winograd_transforms.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/vector_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kMinusOne = 2;  // The place of the point -1.

template <int64_t kSize>
using Line = std::array<Floats, kSize>;

HWY_INLINE Floats plus(Floats x, float factor, Floats y) { return hn::MulAdd(splat(factor), y, x); }

HWY_INLINE Line<4> spread_pixels(const Line<4>& d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]}; }

HWY_INLINE Line<6> spread_pixels(const Line<6>& d) {
  const Floats even_one = plus(d[4], -4, d[2]);
  const Floats odd_one = plus(d[3], -4, d[1]);
  const Floats even_two = d[4] - d[2];
  const Floats odd_two = d[3] - d[1];
  return {plus(even_two, 4, d[0] - d[2]), even_one + odd_one,          even_one - odd_one,
          plus(even_two, 2, odd_two),     plus(even_two, -2, odd_two), plus(d[5] - d[3], -4, odd_two)};
}

template <int64_t kTile>
HWY_INLINE Line<kTile + 2> spread_taps(Floats a, Floats b, Floats c) {
  if constexpr (kTile == 2) {
    const Floats even = (a + c) * splat(0.5F);
    return {a, plus(even, 0.5F, b), plus(even, -0.5F, b), c};
  } else {
    const Floats even_one = (a + c) * splat(-1.F / 6);
    const Floats even_two = plus(a, 4, c) * splat(1.F / 24);
    return {a * splat(0.25F),
            plus(even_one, -1.F / 6, b),
            plus(even_one, 1.F / 6, b),
            plus(even_two, 1.F / 12, b),
            plus(even_two, -1.F / 12, b),
            c};
  }
}

HWY_INLINE Line<2> collect(const Line<4>& m) { return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]}; }

HWY_INLINE Line<4> collect(const Line<6>& m) {
  const Floats even_one = m[1] + m[2];
  const Floats odd_one = m[1] - m[2];
  const Floats even_two = m[3] + m[4];
  const Floats odd_two = m[3] - m[4];
  return {m[0] + even_one + even_two, plus(odd_one, 2, odd_two), plus(even_one, 4, even_two),
          plus(odd_one, 8, odd_two) + m[5]};
}

// Stores one row of planes, and moves `to` past them.
template <size_t kSize>
HWY_INLINE void store_planes(const std::array<Floats, kSize>& line, bool upsample, float*& to, int64_t stride) {
#pragma GCC unroll 6
  for (size_t i = 0; i < kSize; ++i) {
    if (upsample && i == kMinusOne) continue;
    store(line[i], to);
    to += stride;
  }
}

template <int64_t kSize>
void transform_patch_of(bool upsample, const Patch& patch, Range channels, Planes to) {
  for (int64_t channel = 0; channel < channels.size; channel += kLanes) {
    Line<kSize> rows[kSize];
    for (int64_t x = 0; x < kSize; ++x) {
      Line<kSize> column;
#pragma GCC unroll 6
      for (int64_t y = 0; y < kSize; ++y) {
        const Source pixel = patch[y * kSize + x];
        column[y] = pixel ? load(pixel, channels.begin + channel, channels.end()) : splat(0);
      }
      const Line<kSize> spread = spread_pixels(column);
#pragma GCC unroll 6
      for (int64_t y = 0; y < kSize; ++y) rows[y][x] = spread[y];
    }
    float* place = to.data + channel;
    for (int64_t y = 0; y < kSize; ++y) {
      if (!upsample || y != kMinusOne) store_planes(spread_pixels(rows[y]), upsample, place, to.stride);
    }
  }
}

template <int64_t kTile>
void transform_taps_of(bool upsample, TapRows taps, int64_t channels, int64_t columns, Planes to) {
  const int64_t step = taps.tap_stride;
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t column = 0; column < padded(columns); column += kLanes) {
      const float* from = taps.data + channel * taps.channel_stride + column;
      const auto left = spread_taps<kTile>(load(from), load(from + 3 * step), load(from + 6 * step));
      const auto middle = spread_taps<kTile>(load(from + step), load(from + 4 * step), load(from + 7 * step));
      const auto right = spread_taps<kTile>(load(from + 2 * step), load(from + 5 * step), load(from + 8 * step));
      float* place = to.data + channel * kPanelColumns + column;
#pragma GCC unroll 6
      for (int64_t y = 0; y < kTile + 2; ++y) {
        if (upsample && y == kMinusOne) continue;
        store_planes(spread_taps<kTile>(left[y], middle[y], right[y]), upsample, place, to.stride);
      }
    }
  }
}

template <int64_t kTile>
void transform_sums_of(bool upsample, Planes from, int64_t columns, float* tile) {
  constexpr int64_t kSize = kTile + 2;
  for (int64_t column = 0; column < columns; column += kLanes) {
    Line<kSize> halfway[kTile];
    const float* place = from.data + column;
    for (int64_t y = 0; y < kSize; ++y) {
      Line<kSize> row;
#pragma GCC unroll 6
      for (int64_t x = 0; x < kSize; ++x) {
        const bool left_out = upsample && (x == kMinusOne || y == kMinusOne);
        row[x] = left_out ? splat(0) : load(place);
        place += left_out ? 0 : from.stride;
      }
      const Line<kTile> collected = collect(row);
#pragma GCC unroll 4
      for (int64_t x = 0; x < kTile; ++x) halfway[x][y] = collected[x];
    }
    for (int64_t x = 0; x < kTile; ++x) {
      const Line<kTile> collected = collect(halfway[x]);
#pragma GCC unroll 4
      for (int64_t y = 0; y < kTile; ++y) store(collected[y], tile + (y * kTile + x) * kPanelColumns + column);
    }
  }
}

void transform_patch(WinogradForm form, const Patch& patch, Range channels, Planes to) {
  (form.tile == 2 ? transform_patch_of<4> : transform_patch_of<6>)(form.upsample, patch, channels, to);
}

void transform_taps(WinogradForm form, const TapRows& taps, int64_t channels, int64_t columns, Planes to) {
  (form.tile == 2 ? transform_taps_of<2> : transform_taps_of<4>)(form.upsample, taps, channels, columns, to);
}

void transform_sums(WinogradForm form, Planes from, int64_t columns, float* tile) {
  (form.tile == 2 ? transform_sums_of<2> : transform_sums_of<4>)(form.upsample, from, columns, tile);
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(transform_patch);
HWY_EXPORT(transform_taps);
HWY_EXPORT(transform_sums);

void transform_patch(WinogradForm form, const Patch& patch, Range channels, Planes to) {
  HWY_DYNAMIC_DISPATCH(transform_patch)(form, patch, channels, to);
}

void transform_taps(WinogradForm form, const TapRows& taps, int64_t channels, int64_t columns, Planes to) {
  HWY_DYNAMIC_DISPATCH(transform_taps)(form, taps, channels, columns, to);
}

void transform_sums(WinogradForm form, Planes from, int64_t columns, float* tile) {
  HWY_DYNAMIC_DISPATCH(transform_sums)(form, from, columns, tile);
}

}  // namespace headrace::cpu
#endif

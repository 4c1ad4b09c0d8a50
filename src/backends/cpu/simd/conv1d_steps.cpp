#include "backends/cpu/simd/conv1d_steps.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/conv1d_steps.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

// a * factor + b
HWY_INLINE Floats scaled_sum(Floats a, float factor, Floats b) { return hn::MulAdd(a, splat(factor), b); }

// sin(pi * x)^2. The fit of sin(pi * x) / x is good to 2e-8 on the half turn around zero.
HWY_INLINE Floats squared_sine_of_half_turns(Floats x) {
  const Floats rest = x - hn::Round(x);
  const Floats sine =
      rest * polynomial(rest * rest, 3.14159264F, -5.16771008F, 2.55007744F, -0.598290815F, 0.077656776F);
  return sine * sine;
}

template <bool kNorm, bool kSnake>
void stage(const Prologue& prologue, const Matrix& x, float* to) {
  const int64_t width = x.columns;
  const int64_t pitch = padded(width);
  alignas(64) std::array<float, Prologue::kMostChannels> mean, factor, offset, half_turns, amplitude;
  for (int64_t i = 0; i < width; i += kLanes) {
    if constexpr (kNorm) {
      store(load(prologue.mean, i, width), &mean[i]);
      store(load(prologue.factor, i, width), &factor[i]);
      store(load(prologue.offset, i, width), &offset[i]);
    }
    if constexpr (kSnake) {
      store(load(prologue.frequency, i, width) * splat(std::numbers::inv_pi_v<float>), &half_turns[i]);
      store(load(prologue.amplitude, i, width), &amplitude[i]);
    }
  }
  const Floats slope = splat(prologue.negative_slope);
  const auto* from = x.data.as<float>();
  const int64_t row_stride = x.row_stride;
  for (int64_t left = x.rows; left > 0; --left, from += row_stride, to += pitch) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats u = load({from}, i, width);
      if constexpr (kNorm) u = hn::MulAdd(u - load(&mean[i]), load(&factor[i]), load(&offset[i]));
      if constexpr (kSnake)
        u = hn::MulAdd(load(&amplitude[i]), squared_sine_of_half_turns(u * load(&half_turns[i])), u);
      store(leaky_relu(u, slope), to + i);
    }
  }
}

void stage_rows(const Prologue& prologue, const Matrix& x, float* to) {
  if (prologue.frequency) return (prologue.mean ? stage<true, true> : stage<false, true>)(prologue, x, to);
  (prologue.mean ? stage<true, false> : stage<false, false>)(prologue, x, to);
}

// The planes of a point and of its negative.
HWY_INLINE void store_pair(Floats even, Floats odd, float* to, int64_t plane_stride) {
  store(even + odd, to);
  store(even - odd, to + plane_stride);
}

HWY_INLINE void transform_inputs(const float* from, int64_t step, float* to, int64_t plane) {
  Floats d[Conv1dForm::kPoints];
#pragma GCC unroll 8
  for (int64_t i = 0; i < Conv1dForm::kPoints; ++i) d[i] = load(from + i * step);
  store(scaled_sum(d[4] - d[2], 5.25F, d[0] - d[6]), to);
  store(scaled_sum(d[3] - d[5], 5.25F, d[7] - d[1]), to + 7 * plane);
  store_pair(scaled_sum(d[4], -4.25F, d[2] + d[6]), scaled_sum(d[3], -4.25F, d[1] + d[5]), to + plane, plane);
  const Floats middle = d[3] * splat(-2.5F);
  store_pair(scaled_sum(d[4], -1.25F, scaled_sum(d[2], 0.25F, d[6])),
             scaled_sum(d[5], 2, scaled_sum(d[1], 0.5F, middle)), to + 3 * plane, plane);
  store_pair(scaled_sum(d[4], -5, scaled_sum(d[2], 4, d[6])), scaled_sum(d[5], 0.5F, scaled_sum(d[1], 2, middle)),
             to + 5 * plane, plane);
}

void transform_windows(const Conv1dForm& given, const float* staged, int64_t channels, int64_t tiles, Planes to,
                       int64_t row_stride) {
  const Conv1dForm form = given;  // A local copy stays in registers across the stores.
  const int64_t pitch = padded(channels);
  const int64_t step = form.dilation * pitch;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const float* from = staged + form.first_window(tile) * form.stride * pitch;
    float* row = to.data + tile * row_stride;
    for (int64_t segment = 0; segment < form.segments; ++segment, from += form.segment_taps * step, row += channels) {
      if (form.is_direct()) {
        for (int64_t i = 0; i < channels; i += kLanes) store(load(from + i), row + i);
      } else {
        for (int64_t i = 0; i < channels; i += kLanes) transform_inputs(from + i, step, row + i, to.stride);
      }
    }
  }
}

// The taps as a polynomial, at a point and at its negative, over the product of the point's distances to the others.
template <int64_t kTaps>
HWY_INLINE void evaluate_taps(const Floats (&taps)[kTaps], float point, float scale, float* to, int64_t plane_stride) {
  Floats parts[2] = {taps[0] * splat(scale), taps[1] * splat(scale * point)};
  float power = scale * point;
#pragma GCC unroll 4
  for (int64_t i = 2; i < kTaps; ++i) parts[i % 2] = scaled_sum(taps[i], power *= point, parts[i % 2]);
  store_pair(parts[0], parts[1], to, plane_stride);
}

template <int64_t kTaps>
void transform_taps(const SegmentTaps& given, int64_t channels, int64_t columns, Planes to) {
  const SegmentTaps from = given;
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t i = 0; i < padded(columns); i += kLanes) {
      Floats taps[kTaps];
#pragma GCC unroll 5
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        taps[tap] = from.taps[tap] != nullptr ? load(from.taps[tap] + channel * from.channel_stride + i) : splat(0);
      }
      float* place = to.data + channel * kPanelColumns + i;
      store(taps[0], place);
      if constexpr (kTaps > 1) {
        evaluate_taps(taps, 1, -2.F / 9, place + to.stride, to.stride);
        evaluate_taps(taps, 2, 1.F / 90, place + 3 * to.stride, to.stride);
        evaluate_taps(taps, 0.5F, 32.F / 45, place + 5 * to.stride, to.stride);
        store(taps[kTaps - 1], place + 7 * to.stride);
      }
    }
  }
}

void transform_segment(const Conv1dForm& form, const SegmentTaps& from, int64_t channels, int64_t columns, Planes to) {
  constexpr std::array kInstances{transform_taps<1>, transform_taps<2>, transform_taps<3>, transform_taps<4>,
                                  transform_taps<5>};
  kInstances[form.segment_taps - 1](from, channels, columns, to);
}

// Writes the tile as [kTile, kPanelColumns].
template <int64_t kTile>
void transform_sums(const float* from, int64_t plane, int64_t columns, float* tile) {
  for (int64_t i = 0; i < columns; i += kLanes, from += kLanes) {
    Floats parts[3][2];  // For the points 1, 2 and 1/2: what even and what odd powers multiply.
#pragma GCC unroll 3
    for (int64_t point = 0; point < 3; ++point) {
      const Floats positive = load(from + (2 * point + 1) * plane);
      const Floats negative = load(from + (2 * point + 2) * plane);
      parts[point][0] = positive + negative;
      parts[point][1] = positive - negative;
    }
#pragma GCC unroll 7
    for (int64_t row = 0; row < kTile; ++row) {
      const auto power = static_cast<float>(1 << row);
      Floats sum = scaled_sum(parts[2][row % 2], 1 / power, scaled_sum(parts[1][row % 2], power, parts[0][row % 2]));
      if (row == 0) sum += load(from);
      if (row == kTile - 1) sum += load(from + 7 * plane);
      store(sum, tile + row * kPanelColumns + i);
    }
  }
}

HWY_INLINE void finish_row(const Conv1dEpilogue& e, const float* sums, const float* bias, int64_t position) {
  const Source residual = Source{e.residual} + position * e.residual_stride;
  const Source addend = Source{e.addend} + position * e.addend_stride;
  for (int64_t i = 0; i < e.columns; i += kLanes) {
    Floats value = activate(e.activation, load(sums + i) + load(bias + i));
    if (residual) value += load(residual, i, e.columns);
    if (addend) value += load(addend, i, e.columns);
    store(value * splat(e.scale), {e.result + position * e.result_stride}, i, e.columns);
  }
}

void finish_tiles(const Conv1dForm& form, Planes sums, int64_t tiles, const Conv1dEpilogue& epilogue) {
  constexpr std::array kInstances{transform_sums<7>, transform_sums<6>, transform_sums<5>, transform_sums<4>};
  const Conv1dEpilogue e = epilogue;
  alignas(64) std::array<float, kPanelColumns> bias;
  alignas(64) std::array<float, Conv1dForm::kPoints * kPanelColumns> rows;
  for (int64_t i = 0; i < e.columns; i += kLanes) store(e.bias ? load(e.bias, i, e.columns) : splat(0), &bias[i]);
  const int64_t step = form.dilation * e.position_step;
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const float* row = sums.data + tile * kPanelColumns;
    if (!form.is_direct()) {
      kInstances[form.segment_taps - 2](row, sums.stride, e.columns, rows.data());
      row = rows.data();
    }
    int64_t position = e.first_position + form.first_window(tile) * e.position_step;
    for (int64_t left = form.tile(); left > 0 && position < e.length; --left, position += step, row += kPanelColumns) {
      if (position >= 0) finish_row(e, row, bias.data(), position);
    }
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(stage_rows);
HWY_EXPORT(transform_windows);
HWY_EXPORT(transform_segment);
HWY_EXPORT(finish_tiles);

void stage_rows(const Prologue& prologue, const Matrix& x, float* to) {
  HWY_DYNAMIC_DISPATCH(stage_rows)(prologue, x, to);
}

void transform_windows(const Conv1dForm& form, const float* staged, int64_t channels, int64_t tiles, Planes to,
                       int64_t row_stride) {
  HWY_DYNAMIC_DISPATCH(transform_windows)(form, staged, channels, tiles, to, row_stride);
}

void transform_segment(const Conv1dForm& form, const SegmentTaps& from, int64_t channels, int64_t columns, Planes to) {
  HWY_DYNAMIC_DISPATCH(transform_segment)(form, from, channels, columns, to);
}

void finish_tiles(const Conv1dForm& form, Planes sums, int64_t tiles, const Conv1dEpilogue& epilogue) {
  HWY_DYNAMIC_DISPATCH(finish_tiles)(form, sums, tiles, epilogue);
}

}  // namespace headrace::cpu
#endif

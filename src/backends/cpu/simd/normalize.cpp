#include "backends/cpu/simd/normalize.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/normalize.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

void sum_columns(const Matrix& x, float* origins, float* sums, float* squares) {
  const int64_t width = x.columns;
  for (int64_t i = 0; i < width; i += kLanes) {
    store(load(x.data, i, width), origins + i);
    store(splat(0), sums + i);
    store(splat(0), squares + i);
  }
  for (int64_t row = 1; row < x.rows; ++row) {
    const Source from = x.data + row * x.row_stride;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats difference = load(from, i, width) - load(origins + i);
      store(load(sums + i) + difference, sums + i);
      store(hn::MulAdd(difference, difference, load(squares + i)), squares + i);
    }
  }
}

void scale_columns(const Matrix& x, const ColumnScaling& scaling, Activation activation, Target result,
                   int64_t result_stride) {
  const int64_t width = x.columns;
  const auto [means, factors, offsets] = scaling;
  for (int64_t row = 0; row < x.rows; ++row) {
    const Source from = x.data + row * x.row_stride;
    const Target to = result + row * result_stride;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats scaled = hn::MulAdd(load(from, i, width) - load(means + i), load(factors + i), load(offsets + i));
      store(activate(activation, scaled), to, i, width);
    }
  }
}

// The mean of (x - origin), or of its square. Runs of float32 sums are added in float64, so any width is accurate.
template <bool kSquare>
HWY_INLINE float mean_difference(Source x, int64_t width, float origin) {
  constexpr int64_t kRun = 128 * kLanes;
  double total = 0;
  for (int64_t begin = 0; begin < width; begin += kRun) {
    Floats sums = splat(0);
    for (int64_t i = begin; i < std::min(width, begin + kRun); i += kLanes) {
      Floats difference = load(x, i, width) - splat(origin);
      if (i + kLanes > width) difference = hn::IfThenElseZero(hn::FirstN(kFloats, width - i), difference);
      sums += kSquare ? difference * difference : difference;
    }
    total += hn::GetLane(hn::SumOfLanes(kFloats, sums));
  }
  return static_cast<float>(total / static_cast<double>(width));
}

void normalize_row(const LayerNorm& op, Source x, Source weight, Source bias, Target result, int64_t width) {
  const float first = hn::GetLane(load(x, 0, width));
  const float mean = op.centered ? first + mean_difference<false>(x, width, first) : 0;
  const float variance = mean_difference<true>(x, width, mean);
  const float divisor = op.unit_length ? std::max(std::sqrt(variance * static_cast<float>(width)), op.epsilon)
                                       : std::sqrt(variance + op.epsilon);
  const Floats factor = splat(1 / divisor);
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats value = (load(x, i, width) - splat(mean)) * factor;
    if (weight) value *= load(weight, i, width);
    if (bias) value += load(bias, i, width);
    store(activate(op.activation, value), result, i, width);
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(sum_columns);
HWY_EXPORT(scale_columns);
HWY_EXPORT(normalize_row);

void sum_columns(const Matrix& x, float* origins, float* sums, float* squares) {
  HWY_DYNAMIC_DISPATCH(sum_columns)(x, origins, sums, squares);
}

void scale_columns(const Matrix& x, const ColumnScaling& scaling, Activation activation, Target result,
                   int64_t result_stride) {
  HWY_DYNAMIC_DISPATCH(scale_columns)(x, scaling, activation, result, result_stride);
}

void normalize_row(const LayerNorm& op, Source x, Source weight, Source bias, Target result, int64_t width) {
  HWY_DYNAMIC_DISPATCH(normalize_row)(op, x, weight, bias, result, width);
}

}  // namespace headrace::cpu
#endif

#include "backends/vulkan/kernels/packing.h"

#include <algorithm>

namespace headrace::vulkan {
namespace {

constexpr uint32_t kThreads = 256;
constexpr int64_t kRunsForEachThread = 8, kMostPeaks = 512;
// The kinds of pack_weights.comp.
enum class WeightKind : uint8_t { kPlain, kFolded, kPhased };

int64_t run_count(const Layout& x, int64_t width) { return x.elements() / x.shape[3] * ceil_div(width, 4); }

// The table of source_rows.glsl.
Words describe_rows(const Layout& x, int64_t width, const Prologue& prologue = {}) {
  return Words(run_count(x, width), x.shape[3], divisor(ceil_div(width, 4)), divisor(x.shape[1]), divisor(x.shape[2]),
               x.strides, prologue.factor_strides, prologue.negative_slope);
}

struct Scaling {
  Address peaks, inverse;
  int64_t peak_count = 0;
};

Scaling find_scaling(const Operand& x, const Arithmetic& arithmetic, Recipe& recipe) {
  if (x.layout.dtype == arithmetic.dtype) return {};
  const Layout rows = Operand{x.address, coalesce({&x.layout, 1})[0]}.in_four_axes().layout;
  const int64_t count = std::min(kMostPeaks, ceil_div(run_count(rows, rows.shape[3]), kRunsForEachThread * kThreads));
  const Scaling scaling{recipe.scratch(count * 4), recipe.scratch(4), count};
  recipe.add({.shader = "largest",
              .constants = Words(false, rows.dtype, has_vectors(rows, 4)),
              .groups = count,
              .addresses = {scaling.peaks.written(), x.address},
              .push = Words(count),
              .table = describe_rows(rows, rows.shape[3])});
  return scaling;
}

}  // namespace

Arithmetic Arithmetic::choose(DType dtype, bool allow_tf32, const Traits& traits) {
  if (traits.matrix && traits.matrix->takes_bfloat16 && dtype == DType::kBFloat16) return {true, dtype, 8};
  return choose_without_bfloat16(dtype, allow_tf32, traits);
}

Arithmetic Arithmetic::choose_without_bfloat16(DType dtype, bool allow_tf32, const Traits& traits) {
  if (traits.matrix && (dtype != DType::kFloat32 || allow_tf32)) return {true, DType::kFloat16, 8};
  return in_vectors(dtype);
}

Operand Operand::in_four_axes(size_t axis) const {
  Operand wider = *this;
  const size_t count = 4 - layout.rank();
  wider.layout.shape.insert(wider.layout.shape.begin() + static_cast<ptrdiff_t>(axis), count, 1);
  wider.layout.strides.insert(wider.layout.strides.begin() + static_cast<ptrdiff_t>(axis), count, 0);
  return wider;
}

Operand Operand::permuted(const Axes& order) const {
  Operand turned = *this;
  turned.layout.shape = headrace::permuted(layout.shape, order);
  turned.layout.strides = headrace::permuted(layout.strides, order);
  return turned;
}

Operand pack_rows(const Operand& x, const Arithmetic& arithmetic, Recipe& recipe, const Prologue* prologue) {
  if (x.layout.dtype == arithmetic.dtype && has_vectors(x.layout, arithmetic.vector) && prologue == nullptr) return x;
  // What is broadcast is copied once.
  Layout source = x.layout;
  for (size_t axis = 0; axis < 3; ++axis) source.shape[axis] = source.strides[axis] == 0 ? 1 : source.shape[axis];
  Shape shape = source.shape;
  shape[3] = round_up(shape[3], std::max<int64_t>(4, arithmetic.vector));
  const Scaling scaling = find_scaling({x.address, source}, arithmetic, recipe);
  Operand packed{{}, Layout::row_major({arithmetic.dtype, shape}), scaling.inverse};
  packed.address = recipe.scratch(packed.layout.span_bytes());
  const Prologue steps = prologue != nullptr ? *prologue : Prologue{};
  const auto& [factors, frequency, amplitude] = steps.factors_frequency_amplitude;
  const int64_t runs = scaling.peak_count > 0 ? kRunsForEachThread : 1;
  recipe.add(
      {.shader = "pack_rows",
       .constants = Words(false, source.dtype, has_vectors(source, 4), arithmetic.dtype, prologue != nullptr, runs),
       .groups = ceil_div(run_count(source, shape[3]), runs * kThreads),
       .addresses = {packed.address.written(), x.address, scaling.peaks, scaling.inverse.written(), factors, frequency,
                     amplitude},
       .push = Words(scaling.peak_count),
       .table = describe_rows(source, shape[3], steps)});
  for (size_t axis = 0; axis < 3; ++axis) {
    if (source.shape[axis] == 1) packed.layout.strides[axis] = 0;
    packed.layout.shape[axis] = x.layout.shape[axis];
  }
  return packed;
}

Operand pack_weight(const Operand& weight, const Arithmetic& arithmetic, Recipe& recipe, bool folds,
                    const Conv1dPhases* phases, int64_t phase_dilation) {
  const Shape& shape = weight.layout.shape;
  if (!folds && phases == nullptr && weight.layout.dtype == arithmetic.dtype && shape[1] % arithmetic.vector == 0) {
    Layout rows = weight.permuted({0, 2, 3, 1}).layout;
    const Shape flat{1, 1, shape[0], shape[1] * shape[2] * shape[3]};
    if (const auto strides = reshape_strides(rows.shape, rows.strides, flat)) {
      rows = {rows.dtype, flat, *strides, rows.alignment_bytes};
      if (has_vectors(rows, arithmetic.vector)) return {weight.address, rows};
    }
  }
  const int64_t taps_x = folds ? 2 : phases != nullptr ? phases->taps : shape[3];
  const int64_t taps = (folds ? 2 : shape[2]) * taps_x;
  const Size2d planes = folds ? Size2d{2, 2} : Size2d{1, phases != nullptr ? phases->count : 1};
  const int64_t channels = round_up(shape[1], arithmetic.vector);
  const Scaling scaling = find_scaling(weight, arithmetic, recipe);
  Operand packed{
      {}, Layout::row_major({arithmetic.dtype, {planes[0], planes[1], shape[0], taps * channels}}), scaling.inverse};
  packed.address = recipe.scratch(packed.layout.span_bytes());
  const int64_t runs = ceil_div(channels, 8);
  const int64_t count = planes[0] * planes[1] * shape[0] * runs * taps;
  const WeightKind kind = folds ? WeightKind::kFolded : phases != nullptr ? WeightKind::kPhased : WeightKind::kPlain;
  recipe.add({.shader = "pack_weights",
              .constants = Words(false, weight.layout.dtype, arithmetic.dtype, kind),
              .groups = ceil_div(count, kThreads),
              .addresses = {packed.address.written(), weight.address, scaling.peaks, scaling.inverse.written()},
              .push = Words(scaling.peak_count),
              .table = Words(count, shape[1], channels, divisor(taps), divisor(taps_x), divisor(runs),
                             divisor(shape[0]), weight.layout.strides, planes[1], shape[3], phase_dilation)});
  return packed;
}

}  // namespace headrace::vulkan

// Maxima may drop a NaN, but its exponential still reaches the total, and through that every result.
#include "backends/cpu/simd/softmax.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/softmax.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

void softmax_row(Source x, Target result, int64_t width, float* buffer) {
  Floats maximum = splat(-kInfinity);
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats value = load(x, i, width);
    if (i + kLanes > width) value = hn::IfThenElse(hn::FirstN(kFloats, width - i), value, splat(-kInfinity));
    store(value, buffer + i);
    maximum = hn::Max(maximum, value);
  }
  maximum = hn::MaxOfLanes(kFloats, maximum);
  Floats total = splat(0);
  Floats lost = splat(0);  // Kahan's correction, for rows as long as a vocabulary.
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats weight = exp(load(buffer + i) - maximum);
    store(weight, buffer + i);
    const Floats step = weight + lost;
    const Floats next = total + step;
    lost = step - (next - total);
    total = next;
  }
  const Floats factor = splat(1) / hn::SumOfLanes(kFloats, total);
  for (int64_t i = 0; i < width; i += kLanes) store(load(buffer + i) * factor, result, i, width);
}

HWY_INLINE void scale_output(const RunningSoftmax& state, int64_t query, Floats factor) {
  float* const end = state.output + state.head_size * kPanelColumns;
  for (float* place = state.output + query; place < end; place += kPanelColumns) store(load(place) * factor, place);
}

void weigh_scores(const RunningSoftmax& state, float* scores, int64_t keys) {
  float* const end = scores + keys * kPanelColumns;
  for (int64_t query = 0; query < state.queries; query += kLanes) {
    const Floats old_maximum = load(state.maxima + query);
    Floats maximum = old_maximum;
    for (const float* score = scores + query; score < end; score += kPanelColumns) {
      maximum = hn::Max(load(score), maximum);
    }
    // While every key is masked, subtracting the maximum would give NaN.
    const Floats origin = hn::IfThenZeroElse(maximum == splat(-kInfinity), maximum);
    Floats total = splat(0);
    for (float* score = scores + query; score < end; score += kPanelColumns) {
      const Floats weight = exp(load(score) - origin);
      store(weight, score);
      total += weight;
    }
    const Floats decay = exp(old_maximum - origin);
    store(maximum, state.maxima + query);
    store(hn::MulAdd(load(state.totals + query), decay, total), state.totals + query);
    scale_output(state, query, decay);
  }
}

void divide_by_totals(const RunningSoftmax& state) {
  for (int64_t query = 0; query < state.queries; query += kLanes) {
    const Floats total = load(state.totals + query);
    scale_output(state, query, hn::IfThenZeroElse(total == splat(0), splat(1) / total));
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(softmax_row);
HWY_EXPORT(weigh_scores);
HWY_EXPORT(divide_by_totals);

void softmax_row(Source x, Target result, int64_t width, float* buffer) {
  HWY_DYNAMIC_DISPATCH(softmax_row)(x, result, width, buffer);
}

void weigh_scores(const RunningSoftmax& state, float* scores, int64_t keys) {
  HWY_DYNAMIC_DISPATCH(weigh_scores)(state, scores, keys);
}

void divide_by_totals(const RunningSoftmax& state) { HWY_DYNAMIC_DISPATCH(divide_by_totals)(state); }

}  // namespace headrace::cpu
#endif

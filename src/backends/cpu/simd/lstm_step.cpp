#include "backends/cpu/simd/lstm_step.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/lstm_step.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

// Four rows at a time, since an LSTM's come in fours.
void multiply_rows(const Matrix& weight, const float* hidden, float* sums) {
  constexpr int64_t kRows = 4;
  const int64_t width = weight.columns;
  const int64_t whole = width - width % kLanes;
  for (int64_t row = 0; row < weight.rows; row += kRows) {
    const float* first = weight.data.as<float>() + row * weight.row_stride;
    Floats lanes[kRows];
#pragma GCC unroll 4
    for (int64_t j = 0; j < kRows; ++j) {
      lanes[j] = whole < width ? load({first + j * weight.row_stride}, whole, width) * load(hidden + whole) : splat(0);
    }
    for (int64_t i = 0; i < whole; i += kLanes) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < kRows; ++j)
        lanes[j] = hn::MulAdd(load(first + j * weight.row_stride + i), load(hidden + i), lanes[j]);
    }
#pragma GCC unroll 4
    for (int64_t j = 0; j < kRows; ++j) sums[row + j] = hn::GetLane(hn::SumOfLanes(kFloats, lanes[j]));
  }
}

HWY_INLINE Floats total(const GateTerms& gate, int64_t index, int64_t size) {
  const Floats sum = load(gate.input, index, size) + load(gate.recurrent, index, size);
  return gate.bias ? sum + load(gate.bias, index, size) : sum;
}

void update_states(const LstmGates& gates, int64_t size, float* hidden, float* cell) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats state = times_sigmoid(load(cell + i), total(gates.forget, i, size)) +
                         times_sigmoid(tanh(total(gates.cell, i, size)), total(gates.input, i, size));
    store(state, {cell}, i, size);
    store(times_sigmoid(tanh(state), total(gates.output, i, size)), {hidden}, i, size);
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(multiply_rows);
HWY_EXPORT(update_states);

void multiply_rows(const Matrix& weight, const float* hidden, float* sums) {
  HWY_DYNAMIC_DISPATCH(multiply_rows)(weight, hidden, sums);
}

void update_states(const LstmGates& gates, int64_t size, float* hidden, float* cell) {
  HWY_DYNAMIC_DISPATCH(update_states)(gates, size, hidden, cell);
}

}  // namespace headrace::cpu
#endif

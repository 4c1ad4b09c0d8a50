#include "backends/cpu/simd/lstm_step.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/lstm_step.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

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

HWY_EXPORT(update_states);

void update_states(const LstmGates& gates, int64_t size, float* hidden, float* cell) {
  HWY_DYNAMIC_DISPATCH(update_states)(gates, size, hidden, cell);
}

}  // namespace headrace::cpu
#endif

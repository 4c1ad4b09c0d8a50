#include "backends/cpu/simd/epilogue.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/epilogue.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/math_inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {
namespace {

void finish(const Epilogue& epilogue) {
  const Epilogue e = epilogue;  // A local copy stays in registers across the stores.
  for (int64_t row = 0; row < e.rows; ++row) {
    const Source residual = e.residual + row * e.residual_stride;
    const Target result = e.result + row * e.result_stride;
    for (int64_t i = 0; i < e.columns; i += kLanes) {
      Floats value = load(e.sums + row * e.sums_stride + i);
      if (e.bias) value += load(e.bias, i, e.columns);
      if (e.shift) value += load(e.shift, i, e.columns);
      if (e.gates != nullptr) {
        Floats gate = load(e.gates + row * e.sums_stride + i);
        if (e.gate_bias) gate += load(e.gate_bias, i, e.columns);
        value *= activate(e.activation, gate);
      } else {
        value = activate(e.activation, value);
      }
      if (residual) value += load(residual, i, e.columns);
      store(value, result, i, e.columns);
    }
  }
}

}  // namespace
}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::cpu {

HWY_EXPORT(finish);

void finish(const Epilogue& epilogue) { HWY_DYNAMIC_DISPATCH(finish)(epilogue); }

}  // namespace headrace::cpu
#endif

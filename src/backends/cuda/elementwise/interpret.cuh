// One instruction of an elementwise program, on a thread's few neighbouring elements.
#pragma once

#include "backends/cuda/elements.cuh"
#include "backends/scalar_instructions.h"
#include "ops/elementwise.h"

namespace headrace::cuda {

// These expand to long code, so all the lanes share one copy of each. They are the library's accurate versions: the
// fast sine and cosine lose all precision on the arguments of time embeddings.
inline __device__ __noinline__ float apply_long_function(Opcode opcode, float a, float b) {
  switch (opcode) {
    case Opcode::kDiv: return a / b;
    case Opcode::kPow: return powf(a, b);
    case Opcode::kLog: return logf(a);
    case Opcode::kSqrt: return sqrtf(a);
    case Opcode::kSin: return sinf(a);
    case Opcode::kCos: return cosf(a);
    case Opcode::kTanh: return tanhf(a);
    case Opcode::kAtan: return atanf(a);
    case Opcode::kAtan2: return atan2f(a, b);
    default: return (a < 0 ? 0 : a) + log1pf(expf(-fabsf(a)));  // kSoftplus
  }
}

inline __device__ __noinline__ double apply_long_function(Opcode opcode, double a, double b) {
  return apply_to_doubles(opcode, a, b);
}

template <class Register, int kLanes, class Function>
__device__ __forceinline__ void combine(Register (&a)[kLanes], const Register (&b)[kLanes], Function function) {
#pragma unroll
  for (int i = 0; i < kLanes; ++i) a[i] = static_cast<Register>(function(a[i], b[i]));
}

template <int kLanes>
__device__ __forceinline__ void apply_float_only(Opcode opcode, float (&a)[kLanes], const float (&b)[kLanes]) {
  switch (opcode) {
    case Opcode::kExp: return transform(a, [](float x) { return expf(x); });
    case Opcode::kErf: return transform(a, [](float x) { return erff(x); });
    case Opcode::kRsqrt: return transform(a, [](float x) { return rsqrtf(x); });
    case Opcode::kSigmoid: return transform(a, [](float x) { return sigmoid(x); });
    case Opcode::kSilu: return activate(Activation::kSilu, a);
    case Opcode::kGelu: return activate(Activation::kGelu, a);
    case Opcode::kGeluTanh: return activate(Activation::kGeluTanh, a);
    case Opcode::kFloor: return transform(a, [](float x) { return floorf(x); });
    case Opcode::kCeil: return transform(a, [](float x) { return ceilf(x); });
    case Opcode::kRound: return transform(a, [](float x) { return rintf(x); });
    case Opcode::kLeakyRelu: return combine(a, b, [](float x, float slope) { return x < 0 ? x * slope : x; });
    case Opcode::kRoundToFloat16: return transform(a, [](float x) { return to_float(from_float<__half>(x)); });
    case Opcode::kRoundToBFloat16: return transform(a, [](float x) { return to_float(from_float<__nv_bfloat16>(x)); });
    default: return combine(a, b, [&](float x, float y) { return apply_long_function(opcode, x, y); });
  }
}

// a = opcode(a, b), for all opcodes but kSelect. kConstant leaves a as it is.
template <class R, int kLanes>
__device__ __forceinline__ void apply(Opcode opcode, R (&a)[kLanes], const R (&b)[kLanes]) {
  switch (opcode) {
    case Opcode::kConstant: return;
    case Opcode::kNeg: return combine(a, b, [](R x, R) { return -x; });
    case Opcode::kAbs: return combine(a, b, [](R x, R) { return abs(x); });
    case Opcode::kRelu: return combine(a, b, [](R x, R) { return max_or_nan(x, R{0}); });
    case Opcode::kNot: return combine(a, b, [](R x, R) { return x == 0; });
    case Opcode::kAdd: return combine(a, b, [](R x, R y) { return x + y; });
    case Opcode::kSub: return combine(a, b, [](R x, R y) { return x - y; });
    case Opcode::kMul: return combine(a, b, [](R x, R y) { return x * y; });
    case Opcode::kMin: return combine(a, b, [](R x, R y) { return min_or_nan(x, y); });
    case Opcode::kMax: return combine(a, b, [](R x, R y) { return max_or_nan(x, y); });
    case Opcode::kEqual: return combine(a, b, [](R x, R y) { return x == y; });
    case Opcode::kNotEqual: return combine(a, b, [](R x, R y) { return x != y; });
    case Opcode::kLess: return combine(a, b, [](R x, R y) { return x < y; });
    case Opcode::kLessEqual: return combine(a, b, [](R x, R y) { return x <= y; });
    case Opcode::kAnd: return combine(a, b, [](R x, R y) { return x != 0 && y != 0; });
    case Opcode::kOr: return combine(a, b, [](R x, R y) { return x != 0 || y != 0; });
    default:
      if constexpr (std::is_same_v<R, float>) {
        apply_float_only(opcode, a, b);
      } else if constexpr (std::is_same_v<R, double>) {
        combine(a, b, [&](R x, R y) { return apply_long_function(opcode, x, y); });
      } else {
        combine(a, b, [&](R x, R y) { return apply_to_bits(opcode, x, y); });
      }
  }
}

}  // namespace headrace::cuda

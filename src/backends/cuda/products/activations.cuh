// The activations in a product's tiles, which are cheaper than the exact ones.
#pragma once

#include "backends/cuda/elements.cuh"

namespace headrace::cuda {

// x * sigmoid(x * polynomial(x^2)), which is SiLU and the tanh GELU exactly, and GELU to within 4e-6 by a minimax fit.
// One form for the three keeps the unrolled epilogue short, and it has a third of the instructions of erff.
struct SigmoidActivation {
  float c0 = 1, c1 = 0, c2 = 0, c3 = 0, c4 = 0;

  __device__ __forceinline__ static SigmoidActivation of(Activation activation) {
    if (activation == Activation::kGeluTanh) return {1.5957691216F, 0.0713548163F};
    if (activation == Activation::kGelu)
      return {1.59570405F, 7.28786465e-2F, -2.28672234e-4F, -6.38651472e-5F, 2.34669515e-6F};
    return {};
  }

  __device__ __forceinline__ float operator()(float x) const {
    // Both GELUs have saturated long before, and an infinite square would turn a zero coefficient into NaN.
    const float square = fminf(x * x, 100.0F);
    return x * sigmoid(x * (c0 + square * (c1 + square * (c2 + square * (c3 + square * c4)))));
  }
};

// The tanh GELU in half the instructions. The hardware's tanh is good to 2^-11, a quarter of bfloat16's rounding.
__device__ __forceinline__ float quick_gelu_tanh(float x) {
  float tangent;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(x * fmaf(x * x, 0.0356774081F, 0.7978845608F)));
  const float half = 0.5F * x;
  return fmaf(half, tangent, half);
}

// Calls `apply` with the function for results of type T, unless there is no activation.
template <class T, bool kIsGate>
__device__ __forceinline__ void with_activation(Activation activation, auto apply) {
  if (activation == Activation::kRelu) {
    apply([](float x) { return relu(x); });
  } else if (!kIsGate && std::is_same_v<T, __nv_bfloat16> && activation == Activation::kGeluTanh) {
    apply([](float x) { return quick_gelu_tanh(x); });
  } else if (activation != Activation::kNone) {
    apply(SigmoidActivation::of(activation));
  }
}

}  // namespace headrace::cuda

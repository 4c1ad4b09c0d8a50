// The gradient of an activation's argument, from that of its result.
#pragma once

#include "backends/cuda/elements.cuh"

namespace headrace::cuda {

__device__ __forceinline__ float silu_slope(float x) {
  const float s = sigmoid(x);
  return s * (x * (1 - s) + 1);
}

__device__ __forceinline__ float gelu_slope(float x) {
  constexpr float kRootHalf = 0.7071067811865476F;
  constexpr float kInverseRootTwoPi = 0.3989422804014327F;
  return 0.5F * erff(kRootHalf * x) + 0.5F + x * kInverseRootTwoPi * expf(-0.5F * x * x);
}

// The approximation is x * sigmoid(x * (a + b x^2)).
__device__ __forceinline__ float gelu_tanh_slope(float x) {
  constexpr float kA = 1.5957691216057308F;
  const float cubic = x * x * (kA * 0.044715F);
  const float s = sigmoid(x * (cubic + kA));
  return s + (s - s * s) * x * (3 * cubic + kA);
}

// All lanes share one copy of the activations that seldom follow a norm.
inline __device__ __noinline__ float through_rare_activation(Activation activation, float dy, float x) {
  if (activation == Activation::kRelu) return x <= 0 ? 0 : dy;
  return dy * (activation == Activation::kGelu ? gelu_slope(x) : gelu_tanh_slope(x));
}

// argument(i) is what the activation took in lane i.
template <int kLanes, class Argument>
__device__ __forceinline__ void go_through(Activation activation, float (&dy)[kLanes], Argument argument) {
  if (activation == Activation::kSilu) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) dy[i] *= silu_slope(argument(i));
  } else if (activation != Activation::kNone) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) dy[i] = through_rare_activation(activation, dy[i], argument(i));
  }
}

}  // namespace headrace::cuda

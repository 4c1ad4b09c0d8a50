// Element types on the device: choosing one by dtype, conversions, vectors and activations.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/error.h"
#include "ops/op_base.h"

namespace headrace::cuda {

// Returns visitor(T{}), where T is float, __half or __nv_bfloat16.
template <class Visitor>
decltype(auto) dispatch_float(DType dtype, Visitor&& visitor) {
  switch (dtype) {
    case DType::kFloat32: return visitor(float{});
    case DType::kFloat16: return visitor(__half{});
    case DType::kBFloat16: return visitor(__nv_bfloat16{});
    default: throw InternalError("A CUDA kernel for floats was asked for " + std::string(name_of(dtype)) + ".");
  }
}

// Returns visitor(T{}), where T is __half or __nv_bfloat16.
template <class Visitor>
decltype(auto) dispatch_half(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat16) return visitor(__half{});
  if (dtype == DType::kBFloat16) return visitor(__nv_bfloat16{});
  throw InternalError("A CUDA kernel for 16-bit floats was asked for " + std::string(name_of(dtype)) + ".");
}

template <class T>
__device__ __forceinline__ float to_float(T value) {
  return static_cast<float>(value);
}

// Rounds to nearest even.
template <class T>
__device__ __forceinline__ T from_float(float value) {
  return static_cast<T>(value);
}

// Two 16-bit floats in one register, `low` at the lower address.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000U)};
  }
}

// How many elements the widest access moves.
template <class T>
constexpr int kVectorLanes = kVectorBytes / sizeof(T);

// Neighbouring floats that move in one access, so their address must be a multiple of their size.
template <class T, int kLanes = kVectorLanes<T>>
struct Vector {
  static constexpr bool kPaired = sizeof(T) == 2 && kLanes % 2 == 0;
  using Word = std::conditional_t<kPaired, uint32_t, T>;
  static constexpr int kWords = kPaired ? kLanes / 2 : kLanes;
  alignas(sizeof(T) * kLanes) Word words[kWords];

  __device__ __forceinline__ static Vector load(const T* address) { return *reinterpret_cast<const Vector*>(address); }

  // To global memory. Left to itself, CUDA 13.0's compiler often splits such a store into words.
  __device__ __forceinline__ void store(T* address) const {
    if constexpr (sizeof words == sizeof(uint4)) {
      uint4 bits;
      memcpy(&bits, words, sizeof bits);
      const auto [x, y, z, w] = bits;
      asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(address), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
    } else if constexpr (sizeof words == sizeof(uint2)) {
      uint2 bits;
      memcpy(&bits, words, sizeof bits);
      const auto [x, y] = bits;
      asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(address), "r"(x), "r"(y) : "memory");
    } else {
      *reinterpret_cast<Vector*>(address) = *this;
    }
  }

  __device__ __forceinline__ static Vector pack(const float (&values)[kLanes]) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPaired) {
        vector.words[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      } else {
        vector.words[i] = from_float<T>(values[i]);
      }
    }
    return vector;
  }

  __device__ __forceinline__ void unpack(float (&values)[kLanes]) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPaired) {
        const float2 pair = unpack_pair<T>(words[i]);
        values[2 * i] = pair.x;
        values[2 * i + 1] = pair.y;
      } else {
        values[i] = to_float(words[i]);
      }
    }
  }
};

template <class T, int kLanes>
__device__ __forceinline__ void load_floats(const T* address, float (&values)[kLanes]) {
  Vector<T, kLanes>::load(address).unpack(values);
}

template <class T, int kLanes>
__device__ __forceinline__ void store_floats(T* address, const float (&values)[kLanes]) {
  Vector<T, kLanes>::pack(values).store(address);
}

// The same for several vectors, or element by element where they are not aligned.
template <bool kAligned = true, class T, int kCount>
__device__ __forceinline__ void load_run(const T* address, float (&to)[kCount]) {
  constexpr int kAtOnce = kAligned ? kVectorLanes<T> : 1;
#pragma unroll
  for (int i = 0; i < kCount; i += kAtOnce) load_floats(address + i, reinterpret_cast<float(&)[kAtOnce]>(to[i]));
}

template <bool kAligned = true, class T, int kCount>
__device__ __forceinline__ void store_run(T* address, const float (&from)[kCount]) {
  constexpr int kAtOnce = kAligned ? kVectorLanes<T> : 1;
#pragma unroll
  for (int i = 0; i < kCount; i += kAtOnce)
    store_floats(address + i, reinterpret_cast<const float(&)[kAtOnce]>(from[i]));
}

// Two special-function instructions, each good to about 2^-22.
__device__ __forceinline__ float sigmoid(float x) {
  constexpr float kLog2E = 1.4426950408889634F;
  float power, reciprocal;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1.0F + power));
  return reciprocal;
}

// Unlike fmaxf and fminf, these three pass NaN on.
template <class T>
__device__ __forceinline__ T max_or_nan(T a, T b) {
  return a > b || a != a ? a : b;
}
template <class T>
__device__ __forceinline__ T min_or_nan(T a, T b) {
  return a < b || a != a ? a : b;
}
__device__ __forceinline__ float relu(float x) { return x < 0 ? 0.0F : x; }
__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }
__device__ __forceinline__ float gelu(float x) { return 0.5F * x * (1.0F + erff(0.7071067811865476F * x)); }
// (1 + tanh(u)) / 2 is sigmoid(2u), and the first factor is 2 * sqrt(2 / pi).
__device__ __forceinline__ float gelu_tanh(float x) {
  return x * sigmoid(1.5957691216057308F * x * (1.0F + 0.044715F * x * x));
}

__device__ __forceinline__ float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::kRelu: return relu(x);
    case Activation::kSilu: return silu(x);
    case Activation::kGelu: return gelu(x);
    case Activation::kGeluTanh: return gelu_tanh(x);
    default: return x;
  }
}

template <int kCount, class Function>
__device__ __forceinline__ void transform(float (&values)[kCount], Function function) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = function(values[i]);
}

// Branches once for all the values.
template <int kCount>
__device__ __forceinline__ void activate(Activation activation, float (&values)[kCount]) {
  if (activation == Activation::kNone) return;
  if (activation == Activation::kSilu) {
    transform(values, [](float x) { return silu(x); });
  } else if (activation == Activation::kGelu) {
    transform(values, [](float x) { return gelu(x); });
  } else if (activation == Activation::kGeluTanh) {
    transform(values, [](float x) { return gelu_tanh(x); });
  } else {
    transform(values, [](float x) { return relu(x); });
  }
}

}  // namespace headrace::cuda

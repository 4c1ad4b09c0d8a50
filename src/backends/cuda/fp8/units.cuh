// Rounding to float8_e4m3, which holds 2^-9 to 448, in a unit that suits the values.
//
// Units are powers of two. They cost a float no precision, and weights that were stored in fp8 come through unchanged.
#pragma once

#include "backends/cuda/ampere.cuh"

namespace headrace::cuda {

// The largest magnitude so far. As integers, magnitudes keep their order and NaN is above them all.
class Peak {
 public:
  __device__ __forceinline__ void include(float value) { bits_ = max(bits_, __float_as_uint(value) & 0x7fffffffU); }

  template <class T>
  __device__ __forceinline__ void include(const Vector<T>& vector) {
    uint32_t pair = 0;
#pragma unroll
    for (const uint32_t word : vector.words) pair = __vmaxu2(pair, word & 0x7fff7fffU);
    include(unpack_pair<T>(max(pair & 0xffffU, pair >> 16)).x);
  }

  __device__ __forceinline__ friend Peak operator|(Peak a, Peak b) { return a.bits_ > b.bits_ ? a : b; }

  // The least in which the peak is at most 448. The conversion saturates, so this is what carries an infinity or a NaN
  // on: it is NaN for those, and for peaks above 2^48. Its range leaves room for the quotient of two units.
  __device__ __forceinline__ float unit() const {
    constexpr int kMantissaBits = 23, kBias = 127, kMostExponent = 40;
    constexpr uint32_t kAboveThreeQuarters = 0x1fffffU;  // 448 is 1.75 * 2^8.
    const int exponent = static_cast<int>((bits_ + kAboveThreeQuarters) >> kMantissaBits) - kBias - 8;
    if (exponent > kMostExponent) return NAN;
    return __int_as_float((max(exponent, -kMostExponent) + kBias) << kMantissaBits);
  }

 private:
  uint32_t bits_ = 0;
};

// Exact, for a unit that is not NaN.
__device__ __forceinline__ float inverse_of_unit(float unit) {
  return __uint_as_float(0x7f000000U - __float_as_uint(unit));
}

// `a` is at the lowest address.
__device__ __forceinline__ uint32_t pack_fp8(float a, float b, float c, float d) {
  uint32_t bits;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bits)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bits;
}

// To an address in global memory that is a multiple of 8.
__device__ __forceinline__ void store_fp8(Fp8* address, const float (&x)[8], float factor) {
  const uint32_t low = pack_fp8(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor);
  const uint32_t high = pack_fp8(x[4] * factor, x[5] * factor, x[6] * factor, x[7] * factor);
  asm volatile("st.global.v2.b32 [%0], {%1,%2};" ::"l"(address), "r"(low), "r"(high) : "memory");
}

}  // namespace headrace::cuda

// A float32 product from three in float16. Each number is the sum of an upper and a lower half, in a unit that keeps
// both in range; dropping the product of the lower halves leaves an error near 2^-22.
//
// An operand's row is three runs, so that one ordinary product sums lower x upper, upper x lower and upper x upper.
// The small terms come first, since the tensor cores truncate their sums. A number under 2^-39 of its row's largest
// becomes zero, so its product with an infinity is NaN.
#pragma once

#include "backends/cuda/elements.cuh"

namespace headrace::cuda {

constexpr int kHalvedRuns = 3;
// In its unit, the largest magnitude is under twice 2 to this power.
constexpr int kHalvedPeakExponent = 14;

enum class Side : uint8_t { kLeft, kRight };

// Infinities and NaNs need no room: they stay what they are in any unit.
__device__ __forceinline__ float finite_magnitude(float value) { return isfinite(value) ? fabsf(value) : 0.0F; }

// A power of two whose inverse is a float too.
__device__ __forceinline__ float unit_for_halves(float peak) {
  constexpr int kMantissaBits = 23;
  return __int_as_float(max((__float_as_int(peak) >> kMantissaBits) - kHalvedPeakExponent, 1) << kMantissaBits);
}

// `values` are in their unit, and `first_run` is their place in the first run.
template <Side kSide>
__device__ __forceinline__ void store_halves(__half* first_run, int run_length, const float (&values)[4]) {
  const auto whole = Vector<__half, 4>::pack(values);
  float upper[4], lower[4];
  whole.unpack(upper);
  // An infinity must meet only the other side's upper half, or terms of both signs would make it NaN.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const bool is_finite = isfinite(upper[i]);
    lower[i] = is_finite ? values[i] - upper[i] : 0.0F;
    upper[i] = is_finite ? upper[i] : 0.0F;
  }
  store_floats(first_run, kSide == Side::kLeft ? lower : upper);
  store_floats(first_run + run_length, kSide == Side::kLeft ? upper : lower);
  whole.store(first_run + 2 * run_length);
}

}  // namespace headrace::cuda

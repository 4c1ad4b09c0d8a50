// Functions of a vector, good to a few float32 roundings. All pass NaN on. Compiled once for each instruction set.
#if defined(HEADRACE_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_MATH_INL_H
#undef HEADRACE_MATH_INL_H
#else
#define HEADRACE_MATH_INL_H
#endif

#include <limits>
#include <numbers>

#include "backends/cpu/simd/vector_inl.h"
#include "ops/op_base.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The constant term comes first.
template <typename... Rest>
HWY_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return hn::MulAdd(polynomial(x, rest...), x, splat(first));
  }
}

// Highway's Exp keeps neither NaN nor overflow. Results under 3e-38 become zero, so no slow subnormal is ever made.
HWY_INLINE Floats exp(Floats x) {
  constexpr float kLowest = -86.5F;
  constexpr float kHighest = 89;
  constexpr float kRounder = 0x1.8p23F + 126;  // Adding it leaves the biased exponent of 2^(n - 1) in the low bits.
  constexpr float kLn2High = 0x1.63p-1F;       // Short enough that its product with n is exact.
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const Floats bounded = hn::IfThenElse(x > splat(kHighest), splat(kHighest), x);
  const Floats shifted = hn::MulAdd(bounded, splat(std::numbers::log2e_v<float>), splat(kRounder));
  const Floats n = shifted - splat(kRounder);
  const Floats rest = hn::NegMulAdd(n, splat(kLn2Low), hn::NegMulAdd(n, splat(kLn2High), bounded));
  const Floats twice = polynomial(rest, 2.F, 2.F, 1.F, 2.F / 6, 2.F / 24, 2.F / 120, 2.F / 720, 2.F / 5040);
  return hn::IfThenZeroElse(x < splat(kLowest), twice * from_bits(hn::ShiftLeft<23>(bits_of(shifted))));
}

HWY_INLINE Floats times_sigmoid(Floats factor, Floats x) { return factor / (splat(1) + exp(hn::Neg(x))); }

// Near zero the closed form cancels, so the Taylor series takes over; likewise in erf.
HWY_INLINE Floats tanh(Floats x) {
  const Floats series = x * polynomial(x * x, 1.F, -1.F / 3, 2.F / 15, -17.F / 315, 62.F / 2835, -1382.F / 155925);
  return hn::IfThenElse(hn::Abs(x) < splat(0.35F), series, times_sigmoid(splat(2), x + x) - splat(1));
}

// erfc(|x|) to within 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
HWY_INLINE Floats erfc_of_magnitude(Floats x) {
  const Floats t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3275911F), splat(1));
  return t * polynomial(t, 0.254829592F, -0.284496736F, 1.421413741F, -1.453152027F, 1.061405429F) *
         exp(hn::Neg(x * x));
}

HWY_INLINE Floats erf(Floats x) {
  const Floats series = x * splat(2 * std::numbers::inv_sqrtpi_v<float>) *
                        polynomial(x * x, 1.F, -1.F / 3, 1.F / 10, -1.F / 42, 1.F / 216, -1.F / 1320, 1.F / 9360);
  return hn::IfThenElse(hn::Abs(x) < splat(0.6F), series, hn::CopySign(splat(1) - erfc_of_magnitude(x), x));
}

HWY_INLINE Floats gelu(Floats x) {
  const Floats tail = splat(0.5F) * erfc_of_magnitude(x * splat(std::numbers::sqrt2_v<float> / 2));
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

HWY_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kScale = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return times_sigmoid(x, x * polynomial(x * x, kScale, kScale * 0.044715F));
}

HWY_INLINE Floats leaky_relu(Floats x, Floats slope) { return hn::IfThenElse(x < splat(0), x * slope, x); }

HWY_INLINE Floats activate(Activation activation, Floats x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kSilu) return times_sigmoid(x, x);
  if (activation == Activation::kRelu) return hn::IfThenZeroElse(x < splat(0), x);
  return activation == Activation::kGelu ? gelu(x) : gelu_tanh(x);
}

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

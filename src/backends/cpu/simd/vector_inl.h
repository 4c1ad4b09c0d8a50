// Vectors of float32, and their loads and stores in each compute dtype. Compiled once for each instruction set.
#if defined(HEADRACE_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_VECTOR_INL_H
#undef HEADRACE_VECTOR_INL_H
#else
#define HEADRACE_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include <cstring>

#include "backends/cpu/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kPadFloats> kFloats;
constexpr hn::Rebind<uint32_t, decltype(kFloats)> kWords;
constexpr hn::Rebind<int32_t, decltype(kFloats)> kIntegers;
constexpr hn::Rebind<uint16_t, decltype(kFloats)> kHalves;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;
using Halves = hn::Vec<decltype(kHalves)>;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Words word(uint32_t value) { return hn::Set(kWords, value); }
HWY_INLINE Words bits_of(Floats x) { return hn::BitCast(kWords, x); }
HWY_INLINE Floats from_bits(Words x) { return hn::BitCast(kFloats, x); }
HWY_INLINE Halves low_halves(Words x) { return hn::DemoteTo(kHalves, hn::BitCast(kIntegers, x)); }

HWY_INLINE Floats widen_bfloat16(Halves x) { return from_bits(hn::ShiftLeft<16>(hn::PromoteTo(kWords, x))); }

// Highway's own conversion truncates; this one rounds to nearest even.
HWY_INLINE Halves narrow_bfloat16(Floats x) {
  const Words odd = hn::And(hn::ShiftRight<16>(bits_of(x)), word(1));
  const Floats rounded = from_bits(bits_of(x) + word(0x7FFF) + odd);
  return low_halves(hn::ShiftRight<16>(bits_of(hn::IfThenElse(hn::IsNaN(x), from_bits(word(0x7FC00000)), rounded))));
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
constexpr hn::Rebind<hwy::float16_t, decltype(kFloats)> kFloat16s;
HWY_INLINE Floats widen_float16(Halves x) { return hn::PromoteTo(kFloats, hn::BitCast(kFloat16s, x)); }
HWY_INLINE Halves narrow_float16(Floats x) { return hn::BitCast(kHalves, hn::DemoteTo(kFloat16s, x)); }
#else
// Without F16C, Highway's conversions lose infinity, NaN and rounding.
HWY_INLINE Floats widen_float16(Halves x) {
  const Words bits = hn::PromoteTo(kWords, x);
  const Words magnitude = hn::ShiftLeft<13>(hn::And(bits, word(0x7FFF)));
  const Floats finite = from_bits(magnitude) * splat(0x1p112F);
  const Floats value = hn::IfThenElse(finite >= splat(0x1p16F), from_bits(hn::Or(magnitude, word(0x7F800000))), finite);
  return hn::CopySignToAbs(value, from_bits(hn::ShiftLeft<16>(bits)));
}

HWY_INLINE Halves narrow_float16(Floats x) {
  const Floats magnitude = hn::Min(hn::Abs(x), splat(0x1p16F));
  // Adding a number whose last bit is worth one float16 step makes the processor do the rounding.
  const Floats binade = hn::Max(from_bits(hn::And(bits_of(magnitude), word(0x7F800000))), splat(0x1p-14F));
  const Floats rounded = (magnitude + binade * splat(0x1p13F)) - binade * splat(0x1p13F);
  const Floats rebased = hn::IfThenElse(hn::IsNaN(x), from_bits(word(0x7E00 << 13)), rounded * splat(0x1p-112F));
  const Words sign = hn::And(hn::ShiftRight<16>(bits_of(x)), word(0x8000));
  return low_halves(hn::Or(hn::ShiftRight<13>(bits_of(rebased)), sign));
}
#endif

HWY_INLINE Floats load(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store(Floats x, float* to) { hn::StoreU(x, kFloats, to); }

// The branch on the dtype is always predicted, and saves compiling each loop three times.
HWY_INLINE Floats load(Source from, int64_t index) {
  if (HWY_LIKELY(from.dtype == DType::kFloat32)) return load(from.as<float>() + index);
  const Halves halves = hn::LoadU(kHalves, from.as<uint16_t>() + index);
  return from.dtype == DType::kFloat16 ? widen_float16(halves) : widen_bfloat16(halves);
}

HWY_INLINE void store(Floats x, Target to, int64_t index) {
  if (HWY_LIKELY(to.dtype == DType::kFloat32)) {
    store(x, to.as<float>() + index);
  } else {
    hn::StoreU(to.dtype == DType::kFloat16 ? narrow_float16(x) : narrow_bfloat16(x), kHalves,
               to.as<uint16_t>() + index);
  }
}

HWY_NOINLINE inline void load_part(Source from, int64_t count, float* lanes) {
  float raw[kLanes] = {};
  std::memcpy(raw, from.address, count * size_bytes(from.dtype));
  store(load({raw, from.dtype}, 0), lanes);
}

HWY_NOINLINE inline void store_part(const float* lanes, Target to, int64_t count) {
  float raw[kLanes];
  store(load(lanes), {raw, to.dtype}, 0);
  std::memcpy(to.address, raw, count * size_bytes(to.dtype));
}

// These touch nothing from `end` on, and load zeros in its place. `index` is less than `end`.
HWY_INLINE Floats load(Source from, int64_t index, int64_t end) {
  if (HWY_LIKELY(index + kLanes <= end)) return load(from, index);
  float lanes[kLanes];
  load_part(from + index, end - index, lanes);
  return load(lanes);
}

HWY_INLINE void store(Floats x, Target to, int64_t index, int64_t end) {
  if (HWY_LIKELY(index + kLanes <= end)) {
    store(x, to, index);
  } else {
    float lanes[kLanes];
    store(x, lanes);
    store_part(lanes, to + index, end - index);
  }
}

}  // namespace headrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

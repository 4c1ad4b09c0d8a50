// The two 8-bit float formats, which the CPU only reads.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

namespace headrace::cpu {

// E5M2 is IEEE-like. E4M3 has no infinity, and only its last code is NaN.
template <int kFractionBits>
struct Float8 {
  uint8_t bits;

  static constexpr float value_of(int code) {
    constexpr int kBias = (1 << (6 - kFractionBits)) - 1;
    constexpr int kInfinity = 0x7C;
    if (code >= 0x80) return -value_of(code - 0x80);
    if (code == 0x7F || (kFractionBits == 2 && code > kInfinity)) return std::numeric_limits<float>::quiet_NaN();
    if (kFractionBits == 2 && code == kInfinity) return std::numeric_limits<float>::infinity();
    const int exponent = code >> kFractionBits == 0 ? 1 : code >> kFractionBits;
    const int significand = code - ((exponent - 1) << kFractionBits);
    return static_cast<float>(int64_t{significand} << exponent) / (1 << (kBias + kFractionBits));
  }

  explicit operator float() const {
    static constexpr std::array<float, 256> kValues = [] {
      std::array<float, 256> values{};
      for (int code = 0; code < 256; ++code) values.at(code) = value_of(code);
      return values;
    }();
    return kValues[bits];
  }
};

using Float8E4M3 = Float8<3>;
using Float8E5M2 = Float8<2>;

}  // namespace headrace::cpu

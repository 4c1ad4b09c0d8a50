// wgmma<Fp8>: sums[64 x N] (+)= a[64 x 32] b[32 x N] in float8_e4m3, where both operands are contiguous in the depth.
//
// With row = lane / 4 and depth = 4 * (lane % 4), an `a` in registers is the four elements from each of
// (row, depth), (row + 8, depth), (row, depth + 16) and (row + 8, depth + 16) on.
#pragma once

#include <concepts>

#include "backends/cuda/fp8/units.cuh"
#include "backends/cuda/wgmma.cuh"

namespace headrace::cuda {

// clang-format off
#define HEADRACE_WGMMA_FP8_BODY(n, keep, a_and_b, ...)                                                  \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #keep ", 0;\n"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3"                               \
               " {%0,%1,%2,%3" HEADRACE_SUMS_##n(HEADRACE_SUM_NAMES) "}, " a_and_b ", keep, 1, 1; }"    \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                             \
                 HEADRACE_SUMS_##n(HEADRACE_SUM_OPERANDS)                                               \
               : "r"(static_cast<int>(accumulate)), "l"(b.bits()), __VA_ARGS__)

// The other arguments count on from N / 2.
#define HEADRACE_WGMMA_FP8(n, keep, b_bits, a0, a1, a2, a3)                                                       \
  template <std::same_as<Fp8> T>                                                                                  \
  __device__ __forceinline__ void wgmma(float (&sums)[(n) / 2], MatrixDescriptor a, MatrixDescriptor b,           \
                                        bool accumulate = true) {                                                 \
    HEADRACE_WGMMA_FP8_BODY(n, keep, "%" #a0 ", %" #b_bits, "l"(a.bits()));                                       \
  }                                                                                                               \
  template <std::same_as<Fp8> T>                                                                                  \
  __device__ __forceinline__ void wgmma(float (&sums)[(n) / 2], const uint32_t (&a)[4], MatrixDescriptor b,       \
                                        bool accumulate = true) {                                                 \
    HEADRACE_WGMMA_FP8_BODY(n, keep, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b_bits,                          \
                            "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                          \
  }

HEADRACE_WGMMA_FP8(128, 64, 65, 66, 67, 68, 69)
HEADRACE_WGMMA_FP8(136, 68, 69, 70, 71, 72, 73)
HEADRACE_WGMMA_FP8(160, 80, 81, 82, 83, 84, 85)
HEADRACE_WGMMA_FP8(256, 128, 129, 130, 131, 132, 133)
#undef HEADRACE_WGMMA_FP8
#undef HEADRACE_WGMMA_FP8_BODY
// clang-format on

}  // namespace headrace::cuda

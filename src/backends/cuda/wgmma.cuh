// Hopper's warpgroup matrix product: sums[64 x N] (+)= a[64 x 16] b[16 x N], 16-bit operands and float32 sums.
//
// Warp w of the warpgroup holds rows 16w to 16w + 15. Its sums[4j] to sums[4j + 3] are columns 8j to 8j + 7, and those,
// like an `a` in registers, are laid out as for mma_16x8x16. The product is asynchronous:
//   begin_wgmma(); wgmma<T>(...); ...; commit_wgmma(); ...; wait_for_wgmma<0>(); pin_registers(sums);
#pragma once

#include "backends/cuda/ampere.cuh"

namespace headrace::cuda {

// Which axis of an operand is contiguous in shared memory: the summed one, or the one that the result keeps.
enum class Major : uint8_t { kDepth, kOuter };

// An operand in shared memory, as a tensor copy leaves it: swizzled rows of 32, 64 or 128 bytes, one after another.
struct MatrixDescriptor {
  uint32_t low, high;

  // Moves the start by a multiple of 16 bytes: along a row, or over whole groups of 8 rows.
  __device__ __forceinline__ MatrixDescriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4), high}; }
  __device__ __forceinline__ uint64_t bits() const { return static_cast<uint64_t>(high) << 32 | low; }
};

// Major::kDepth: a row is one outer index, and the next 16 depths start 32 bytes along it.
// Major::kOuter: a row is one depth, the next 16 depths start 16 rows on, and outer indices beyond the row's length
//                continue in another tile, `next_tile_bytes` away.
// `group_bytes` is the distance between groups of 8 rows.
template <int kRowBytes>
__device__ __forceinline__ MatrixDescriptor describe_matrix(uint32_t address, uint32_t next_tile_bytes = 16,
                                                            uint32_t group_bytes = 8 * kRowBytes) {
  static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128);
  constexpr uint32_t kSwizzleCode = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
  return {(address & 0x3ffffU) >> 4 | (next_tile_bytes >> 4) << 16, group_bytes >> 4 | kSwizzleCode << 30};
}

// Comes before the first product, and again whenever other instructions have written its registers.
__device__ __forceinline__ void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending committed groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of these registers across this point; it does not know that wgmma is
// asynchronous.
template <int kCount>
__device__ __forceinline__ void pin_registers(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin_registers(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// PTX wants every register spelled out. HEADRACE_SUMS_N applies X to the numbers of all sums but the first four.
// clang-format off
#define HEADRACE_SUMS_8(X)
#define HEADRACE_SUMS_16(X) HEADRACE_SUMS_8(X) X(4, 5, 6, 7)
#define HEADRACE_SUMS_24(X) HEADRACE_SUMS_16(X) X(8, 9, 10, 11)
#define HEADRACE_SUMS_32(X) HEADRACE_SUMS_24(X) X(12, 13, 14, 15)
#define HEADRACE_SUMS_40(X) HEADRACE_SUMS_32(X) X(16, 17, 18, 19)
#define HEADRACE_SUMS_48(X) HEADRACE_SUMS_40(X) X(20, 21, 22, 23)
#define HEADRACE_SUMS_56(X) HEADRACE_SUMS_48(X) X(24, 25, 26, 27)
#define HEADRACE_SUMS_64(X) HEADRACE_SUMS_56(X) X(28, 29, 30, 31)
#define HEADRACE_SUMS_72(X) HEADRACE_SUMS_64(X) X(32, 33, 34, 35)
#define HEADRACE_SUMS_80(X) HEADRACE_SUMS_72(X) X(36, 37, 38, 39)
#define HEADRACE_SUMS_88(X) HEADRACE_SUMS_80(X) X(40, 41, 42, 43)
#define HEADRACE_SUMS_96(X) HEADRACE_SUMS_88(X) X(44, 45, 46, 47)
#define HEADRACE_SUMS_104(X) HEADRACE_SUMS_96(X) X(48, 49, 50, 51)
#define HEADRACE_SUMS_112(X) HEADRACE_SUMS_104(X) X(52, 53, 54, 55)
#define HEADRACE_SUMS_120(X) HEADRACE_SUMS_112(X) X(56, 57, 58, 59)
#define HEADRACE_SUMS_128(X) HEADRACE_SUMS_120(X) X(60, 61, 62, 63)
#define HEADRACE_SUMS_136(X) HEADRACE_SUMS_128(X) X(64, 65, 66, 67)
#define HEADRACE_SUMS_144(X) HEADRACE_SUMS_136(X) X(68, 69, 70, 71)
#define HEADRACE_SUMS_152(X) HEADRACE_SUMS_144(X) X(72, 73, 74, 75)
#define HEADRACE_SUMS_160(X) HEADRACE_SUMS_152(X) X(76, 77, 78, 79)
#define HEADRACE_SUMS_168(X) HEADRACE_SUMS_160(X) X(80, 81, 82, 83)
#define HEADRACE_SUMS_176(X) HEADRACE_SUMS_168(X) X(84, 85, 86, 87)
#define HEADRACE_SUMS_184(X) HEADRACE_SUMS_176(X) X(88, 89, 90, 91)
#define HEADRACE_SUMS_192(X) HEADRACE_SUMS_184(X) X(92, 93, 94, 95)
#define HEADRACE_SUMS_200(X) HEADRACE_SUMS_192(X) X(96, 97, 98, 99)
#define HEADRACE_SUMS_208(X) HEADRACE_SUMS_200(X) X(100, 101, 102, 103)
#define HEADRACE_SUMS_216(X) HEADRACE_SUMS_208(X) X(104, 105, 106, 107)
#define HEADRACE_SUMS_224(X) HEADRACE_SUMS_216(X) X(108, 109, 110, 111)
#define HEADRACE_SUMS_232(X) HEADRACE_SUMS_224(X) X(112, 113, 114, 115)
#define HEADRACE_SUMS_240(X) HEADRACE_SUMS_232(X) X(116, 117, 118, 119)
#define HEADRACE_SUMS_248(X) HEADRACE_SUMS_240(X) X(120, 121, 122, 123)
#define HEADRACE_SUMS_256(X) HEADRACE_SUMS_248(X) X(124, 125, 126, 127)
#define HEADRACE_SUM_NAMES(i, j, k, l) ",%" #i ",%" #j ",%" #k ",%" #l
#define HEADRACE_SUM_OPERANDS(i, j, k, l) , "+f"(sums[i]), "+f"(sums[j]), "+f"(sums[k]), "+f"(sums[l])

#define HEADRACE_WGMMA_OF_TYPE(type, n, keep, a_and_b, majors, ...)                                   \
  asm volatile("{ .reg .pred keep; setp.ne.b32 keep, %" #keep ", 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                        \
               " {%0,%1,%2,%3" HEADRACE_SUMS_##n(HEADRACE_SUM_NAMES) "}, " a_and_b ", keep, 1, 1, " majors "; }" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                           \
                 HEADRACE_SUMS_##n(HEADRACE_SUM_OPERANDS)                                             \
               : "r"(static_cast<int>(accumulate)), "l"(b.bits()), "n"(static_cast<int>(kMajorB)), __VA_ARGS__)

#define HEADRACE_WGMMA_BODY(...)                                                   \
  if constexpr (std::is_same_v<T, __half>) HEADRACE_WGMMA_OF_TYPE("f16", __VA_ARGS__); \
  else HEADRACE_WGMMA_OF_TYPE("bf16", __VA_ARGS__)

// Defines wgmma for N columns, with `a` in shared memory and in registers. The other arguments count on from N / 2.
#define HEADRACE_WGMMA(n, keep, b_bits, b_major, a0, a1, a2, a3)                                                    \
  template <SixteenBitFloat T, Major kMajorB = Major::kDepth, Major kMajorA = Major::kDepth>                        \
  __device__ __forceinline__ void wgmma(float (&sums)[(n) / 2], MatrixDescriptor a, MatrixDescriptor b,             \
                                        bool accumulate = true) {                                                   \
    HEADRACE_WGMMA_BODY(n, keep, "%" #a0 ", %" #b_bits, "%" #a1 ", %" #b_major,                                     \
                        "l"(a.bits()), "n"(static_cast<int>(kMajorA)));                                             \
  }                                                                                                                 \
  template <SixteenBitFloat T, Major kMajorB = Major::kDepth>                                                       \
  __device__ __forceinline__ void wgmma(float (&sums)[(n) / 2], const uint32_t (&a)[4], MatrixDescriptor b,         \
                                        bool accumulate = true) {                                                   \
    HEADRACE_WGMMA_BODY(n, keep, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b_bits, "%" #b_major,                  \
                        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                \
  }

HEADRACE_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
HEADRACE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
HEADRACE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
HEADRACE_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
HEADRACE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
HEADRACE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
HEADRACE_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
HEADRACE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
HEADRACE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
HEADRACE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
HEADRACE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
HEADRACE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
HEADRACE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
HEADRACE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
HEADRACE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
HEADRACE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
HEADRACE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace headrace::cuda

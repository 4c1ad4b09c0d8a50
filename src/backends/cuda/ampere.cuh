// Typed wrappers of the tensor-core and asynchronous-copy instructions that every GPU from sm_80 on has.
//
// Shared memory is addressed by 32-bit byte offsets (shared_address). In the fragment layouts below,
// row = lane / 4 and column = 2 * (lane % 4).
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cuda/elements.cuh"

namespace headrace::cuda {

template <class T>
concept SixteenBitFloat = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

// A float8_e4m3, as the tensor cores take it from sm_89 on.
struct Fp8 {
  uint8_t bits;
};

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Rounds to nearest. The tensor cores themselves would truncate.
__device__ __forceinline__ uint32_t round_to_tf32(float value) {
  uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

// Starts a copy of 16 aligned bytes. Where `inside` is false it writes zeros and reads nothing.
__device__ __forceinline__ void copy_async(uint32_t to_shared, const void* from_global, bool inside = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to_shared), "l"(from_global), "r"(inside ? 16 : 0)
               : "memory");
}

// Closes the group of copies that this thread has started since the last call.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's groups are unfinished. Other threads' copies need a barrier too.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Loads 8x8 matrices of 16-bit elements. Lanes 8i to 8i+7 give the addresses of the 16-byte rows of matrix i, and
// each lane gets elements (row, column) and (row, column + 1) of it in to[i].
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

// As load_matrices, but each lane gets elements (column, row) and (column + 1, row).
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&to)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

#define HEADRACE_MMA(shape_and_types)                                                                  \
  asm("mma.sync.aligned." shape_and_types ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums[16x8] += a[16x16] b[16x8], over one warp.
//   sums  (row, column), (row, column + 1), (row + 8, column), (row + 8, column + 1)
//   a     the pairs that start at (row, column), (row + 8, column), (row, column + 8), (row + 8, column + 8)
//   b     for output column `row`, the pairs that start at depths `column` and `column + 8`
template <SixteenBitFloat T>
__device__ __forceinline__ void mma_16x8x16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>) {
    HEADRACE_MMA("m16n8k16.row.col.f32.f16.f16");
  } else {
    HEADRACE_MMA("m16n8k16.row.col.f32.bf16.bf16");
  }
}

// sums[16x8] += a[16x8] b[8x8] in TF32. With depth = lane % 4:
//   a     (row, depth), (row + 8, depth), (row, depth + 4), (row + 8, depth + 4)
//   b     for output column `row`, depths `depth` and `depth + 4`
__device__ __forceinline__ void mma_16x8x8_tf32(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  HEADRACE_MMA("m16n8k8.row.col.f32.tf32.tf32");
}

// sums[16x8] += a[16x32] b[32x8] in fp8, from sm_89 on. Its operands' bytes lie as those of mma_16x8x16 do.
__device__ __forceinline__ void mma_16x8x32_fp8(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  HEADRACE_MMA("m16n8k32.row.col.f32.e4m3.e4m3");
}

#undef HEADRACE_MMA

// Barrier `id` (1 to 15; __syncthreads uses 0) opens once `threads` threads have arrived at it or wait on it.
__device__ __forceinline__ void sync_named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void arrive_at_named_barrier(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace headrace::cuda

// The softmax of rows whose scores arrive a tile at a time, in tensor-core fragments.
//
// A fragment array covers 16 rows: values[4j] to values[4j + 3] are columns 8j to 8j + 7, as in mma_16x8x16. So each
// thread has a part of two rows, its upper and its lower one, and four neighbouring lanes have all of them.
#pragma once

#include <cmath>

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/launch.cuh"

namespace headrace::cuda {

// In a form that the compiler knows to be the same in all lanes.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kWholeWarp, threadIdx.x / kWarpSize, 0); }

// 0 for the thread's upper row and 1 for its lower one.
__device__ constexpr int fragment_half(int index) { return index / 2 % 2; }

__device__ __forceinline__ int fragment_row(int half) {
  return static_cast<int>(threadIdx.x) % kWarpSize / 4 + 8 * half;
}

// Relative to the thread's first column.
__device__ constexpr int fragment_column_offset(int index) { return index / 4 * 8 + index % 2; }

__device__ __forceinline__ int first_fragment_column() { return static_cast<int>(threadIdx.x) % 4 * 2; }

// Gives no weight to the columns from `upper_end` on in the upper row, and from `lower_end` on in the lower one.
template <int kCount>
__device__ __forceinline__ void hide_columns(float (&scores)[kCount], int upper_end, int lower_end) {
  const int ends[] = {upper_end - first_fragment_column(), lower_end - first_fragment_column()};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (fragment_column_offset(i) >= ends[fragment_half(i)]) scores[i] = -INFINITY;
  }
}

template <int kCount>
__device__ __forceinline__ void scale_rows(float (&values)[kCount], float2 factors) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= fragment_half(i) == 0 ? factors.x : factors.y;
}

// Rounds columns 16 * step to 16 * step + 15 into the left operand of a product. Those past the end are zero.
template <SixteenBitFloat T, int kCount>
__device__ __forceinline__ void pack_columns(uint32_t (&packed)[4], const float (&values)[kCount], int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int first = 8 * step + 2 * i;
    packed[i] = first < kCount ? pack_pair<T>(values[first], values[first + 1]) : 0;
  }
}

// Adds up, in every warp of `kSlices`, the partial scores that each has from its slice of the head. All add in the same
// order, so they agree to the bit. `exchange` has room for all threads' scores, and `synchronize` makes them meet.
template <int kSlices, int kSliceThreads, int kCount, class Synchronize>
__device__ __forceinline__ void sum_over_slices(float (&scores)[kCount], float4* exchange, int slice, int thread,
                                                Synchronize synchronize) {
  const auto place = [&](int owner, int i) -> float4& {
    return exchange[(i / 4 * kSlices + owner) * kSliceThreads + thread];
  };
#pragma unroll
  for (int i = 0; i < kCount; i += 4) place(slice, i) = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  synchronize();
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    // A sum of two does not depend on their order, so there a thread need not read its own part back.
    if constexpr (kSlices > 2) scores[i] = scores[i + 1] = scores[i + 2] = scores[i + 3] = -0.0F;
#pragma unroll
    for (int owner = 0; owner < (kSlices > 2 ? kSlices : 1); ++owner) {
      const float4 part = place(kSlices > 2 ? owner : 1 - slice, i);
      scores[i] += part.x;
      scores[i + 1] += part.y;
      scores[i + 2] += part.z;
      scores[i + 3] += part.w;
    }
  }
}

__device__ __forceinline__ float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// The sum over the four lanes that share a row.
__device__ __forceinline__ float sum_over_row(float part) {
  part += __shfl_xor_sync(kWholeWarp, part, 1);
  return part + __shfl_xor_sync(kWholeWarp, part, 2);
}

// In two chains, so that an instruction need not wait for the one before it.
template <int kCount, class Combine>
__device__ __forceinline__ float fold_row(const float (&values)[kCount], int half, Combine combine) {
  float even = values[2 * half];
  float odd = values[2 * half + 1];
#pragma unroll
  for (int i = 4; i < kCount; i += 4) {
    even = combine(even, values[i + 2 * half]);
    odd = combine(odd, values[i + 2 * half + 1]);
  }
  return combine(even, odd);
}

// The largest of a whole row.
template <int kCount>
__device__ __forceinline__ float row_peak(const float (&values)[kCount], int half) {
  float peak = fold_row(values, half, [](float a, float b) { return fmaxf(a, b); });
  peak = fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 1));
  return fmaxf(peak, __shfl_xor_sync(kWholeWarp, peak, 2));
}

class RunningSoftmax {
 public:
  // Replaces each score by 2^(factor * score - the row's peak so far), where `factor` is positive. Returns the
  // factors that bring sums over the earlier tiles to the new peaks.
  template <int kCount>
  __device__ __forceinline__ float2 absorb(float (&scores)[kCount], float factor) {
    float bases[2];
    float corrections[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = fmaxf(peaks_[half], __fmul_rn(row_peak(scores, half), factor));
      // While a row is wholly masked, its weights must be zero and not 2^(inf - inf).
      bases[half] = peak == -INFINITY ? 0.0F : peak;
      corrections[half] = power_of_two(peaks_[half] - bases[half]);
      peaks_[half] = peak;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = power_of_two(fmaf(scores[i], factor, -bases[fragment_half(i)]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = fold_row(scores, half, [](float a, float b) { return a + b; });
      totals_[half] = fmaf(totals_[half], corrections[half], total);
    }
    return {corrections[0], corrections[1]};
  }

  // The factors that make each row's weights add up to one; zero for a row that has none.
  __device__ __forceinline__ float2 normalizers() const { return {normalizer(totals_[0]), normalizer(totals_[1])}; }

  __device__ __forceinline__ float peak(int half) const { return peaks_[half]; }
  __device__ __forceinline__ float total(int half) const { return sum_over_row(totals_[half]); }

 private:
  __device__ __forceinline__ static float normalizer(float total) {
    total = sum_over_row(total);
    return total == 0 ? 0.0F : __fdividef(1.0F, total);
  }

  float peaks_[2] = {-INFINITY, -INFINITY};
  float totals_[2] = {0, 0};  // Over this thread's columns only.
};

}  // namespace headrace::cuda

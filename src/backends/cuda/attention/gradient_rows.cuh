// The arithmetic between the products of attention's gradient, on fragments as softmax.cuh describes them.
#pragma once

#include "backends/cuda/attention/gradient_problem.h"
#include "backends/cuda/attention/softmax.cuh"

namespace headrace::cuda {

struct HeadIndex {
  int batch, head;
};

template <class T>
__device__ __forceinline__ T* row_of(const HeadTensor& tensor, HeadIndex at, int64_t token) {
  return static_cast<T*>(tensor.data) + at.batch * tensor.batch_stride + at.head * tensor.head_stride +
         token * tensor.token_stride;
}

__device__ __forceinline__ float* statistics_of(const AttentionGradientProblem& problem, HeadIndex at,
                                                QueryStatistic statistic) {
  return problem.statistics +
         ((at.batch * problem.heads + at.head) * kQueryStatistics + statistic) * problem.padded_queries;
}

// Within a group the statistics are ordered so that the four columns of a thread in the key pass are one vector.
__device__ __forceinline__ int place_in_group(int query) { return query % 8 / 2 * 4 + query / 8 * 2 + query % 2; }

// Replaces each value by change(value, its column's statistic). `statistics` is the shared address of a tile's.
template <int kCount, class Change>
__device__ __forceinline__ void change_by_column(float (&values)[kCount], uint32_t statistics, Change change) {
  const uint32_t own = statistics + threadIdx.x % 4 * sizeof(float4);
#pragma unroll
  for (int first = 0; first < kCount; first += 8) {
    float columns[4];
    asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];"
                 : "=f"(columns[0]), "=f"(columns[1]), "=f"(columns[2]), "=f"(columns[3])
                 : "r"(own + first / 8 * kStatisticsGroup * static_cast<int>(sizeof(float)))
                 : "memory");
#pragma unroll
    for (int i = 0; i < 8; ++i) values[first + i] = change(values[first + i], columns[i / 4 * 2 + i % 2]);
  }
}

// What the query pass knows of a warp's 16 queries.
template <SixteenBitFloat T>
class QueryRows {
 public:
  template <int kHeadSize, bool kHasVectorRows>
  __device__ __forceinline__ void begin(const AttentionGradientProblem& problem, HeadIndex at, int64_t first_query) {
    softmax_ = {};
    float2 sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t query = first_query + fragment_row(half);
      const T* const dy = row_of<T>(problem.dy, at, query);
      const T* const result = row_of<T>(problem.result, at, query);
      const int size = query < problem.queries ? problem.head_size : 0;
      sums[half] = kHasVectorRows || (problem.dy.vector_rows && problem.result.vector_rows)
                       ? sum_vectors<kHeadSize>(dy, result, size)
                       : sum_elements(dy, result, size);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float offset = sum_over_row(sums[half].x);
      const int64_t query = first_query + place_in_group(fragment_row(half));
      if (writes_statistics(problem, first_query)) statistics_of(problem, at, kOffset)[query] = offset;
      gains_[half] = kNeedsGain ? fminf(1.0F, kLongestDy * rsqrtf(sum_over_row(sums[half].y))) : 1.0F;
      offsets_[half] = offset * gains_[half];
    }
  }

  // As RunningSoftmax::absorb.
  template <int kCount>
  __device__ __forceinline__ float2 weigh(float (&scores)[kCount], float factor) {
    return softmax_.absorb(scores, factor);
  }

  // Turns dP into dS, but for a factor in each row.
  template <int kCount>
  __device__ __forceinline__ void differentiate(float (&dweights)[kCount], const float (&weights)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      dweights[i] = weights[i] * fmaf(dweights[i], gains_[fragment_half(i)], -offsets_[fragment_half(i)]);
    }
  }

  // Writes the softmax's statistics, and returns the factors that turn the sums into dquery.
  __device__ __forceinline__ float2 finish(const AttentionGradientProblem& problem, HeadIndex at, int64_t first_query,
                                           bool masked) const {
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = softmax_.total(half);
      factors[half] = total == 0 ? 0.0F : __fdividef(problem.scale, total * gains_[half]);
      // A row that attends to nothing has only scores of -inf, which must stay so.
      const float peak = total == 0 ? 0.0F : softmax_.peak(half);
      const float log_total = total == 0 ? 0.0F : __log2f(total);
      if (!writes_statistics(problem, first_query)) continue;
      const int64_t query = first_query + place_in_group(fragment_row(half));
      statistics_of(problem, at, kLogTotal)[query] = masked ? log_total : peak + log_total;
      if (masked) statistics_of(problem, at, kPeak)[query] = peak;
    }
    return {factors[0], factors[1]};
  }

 private:
  // Weights are not yet divided by their total when dS is rounded, so under a loss scale float16 could overflow where
  // the true dS fits. A long row of dy is therefore shortened to this length. That leaves room for values up to 16,000,
  // and keeps all of dS's digits for values down to about 0.001.
  static constexpr float kLongestDy = 4;
  static constexpr bool kNeedsGain = std::is_same_v<T, __half>;

  __device__ __forceinline__ static bool writes_statistics(const AttentionGradientProblem& problem,
                                                           int64_t first_query) {
    return threadIdx.x % 4 == 0 && first_query < problem.queries;
  }

  // This lane's part of the sums of dy * result and of dy^2.
  template <int kHeadSize>
  __device__ __forceinline__ static float2 sum_vectors(const T* dy, const T* result, int size) {
    constexpr int kLanes = kVectorBytes / sizeof(T);
    float2 sums{0, 0};
#pragma unroll
    for (int first = 0; first < kHeadSize; first += 4 * kLanes) {
      const int column = first + threadIdx.x % 4 * kLanes;
      const uint4 a = column < size ? *reinterpret_cast<const uint4*>(dy + column) : uint4{};
      const uint4 b = column < size ? *reinterpret_cast<const uint4*>(result + column) : uint4{};
      const uint32_t words[][2] = {{a.x, b.x}, {a.y, b.y}, {a.z, b.z}, {a.w, b.w}};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 x = unpack_pair<T>(words[i][0]);
        const float2 y = unpack_pair<T>(words[i][1]);
        sums = {fmaf(x.x, y.x, fmaf(x.y, y.y, sums.x)), fmaf(x.x, x.x, fmaf(x.y, x.y, sums.y))};
      }
    }
    return sums;
  }

  __device__ __forceinline__ static float2 sum_elements(const T* dy, const T* result, int size) {
    float2 sums{0, 0};
#pragma unroll 1
    for (int column = threadIdx.x % 4; column < size; column += 4) {
      const auto x = static_cast<float>(dy[column]);
      sums = {fmaf(x, static_cast<float>(result[column]), sums.x), fmaf(x, x, sums.y)};
    }
    return sums;
  }

  RunningSoftmax softmax_;
  float gains_[2];
  float offsets_[2];
};

// The key pass has keys for rows and queries for columns. This turns its scores into weights.
template <int kCount>
__device__ __forceinline__ void weigh_columns(float (&scores)[kCount], float factor, uint32_t log_totals) {
  change_by_column(scores, log_totals,
                   [&](float score, float log_total) { return power_of_two(fmaf(score, factor, -log_total)); });
}

// Turns the key pass's dP into dS.
template <int kCount>
__device__ __forceinline__ void differentiate_columns(float (&dweights)[kCount], const float (&weights)[kCount],
                                                      uint32_t offsets) {
  change_by_column(dweights, offsets, [](float dweight, float offset) { return dweight - offset; });
#pragma unroll
  for (int i = 0; i < kCount; ++i) dweights[i] *= weights[i];
}

// Leaves one split's sums for a warp's 16 keys. `part` is 0 for dkey and 1 for dvalue.
template <int kCount>
__device__ __forceinline__ void write_partial_sums(const AttentionGradientProblem& problem, HeadIndex at, int split,
                                                   int part, int64_t first_key, const float (&sums)[kCount]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t key = first_key + fragment_row(half);
    if (key >= problem.keys) continue;
    const int64_t token = ((2 * split + part) * problem.batch + at.batch) * problem.keys + key;
    float* const row = problem.partial_sums + (token * problem.heads + at.head) * 2 * kCount + first_fragment_column();
#pragma unroll
    for (int i = 2 * half; i < kCount; i += 4) {
      *reinterpret_cast<float2*>(row + fragment_column_offset(i)) = {sums[i], sums[i + 1]};
    }
  }
}

// The tokens of one head that a block owns, and the tiles that it visits.
struct GradientJob {
  HeadIndex at;
  int block, split;

  __device__ __forceinline__ GradientJob(uint32_t index, uint32_t blocks, uint32_t splits, uint32_t heads)
      : at{static_cast<int>(index / blocks / splits / heads), static_cast<int>(index / blocks / splits % heads)},
        block(index % blocks),
        split(index / blocks % splits) {}
};

}  // namespace headrace::cuda

// What the kernels of attention's gradient are told, and how they offer themselves to the rule that chooses them.
//
// With weights P = softmax(scores), dP = dy value^T and offset = the row sums of dy * result:
//   dS = P * (dP - offset),  dquery = scale * dS key,  dkey = scale * dS^T query,  dvalue = P^T dy.
// Two passes share this out so that every sum has one owner, and thus a fixed order. In the query pass a block owns
// some queries, visits all keys, works out their softmax as the forward kernel does, and leaves its statistics. In the
// key pass a block owns some keys and visits the queries.
#pragma once

#include "backends/cuda/attention/problem.h"

namespace headrace::cuda {

// A weight is 2^(score - peak - log total). Only a mask can make the peak so large that it would swallow the other
// term, so without one the log total includes it.
enum QueryStatistic : uint8_t { kLogTotal, kOffset, kPeak, kQueryStatistics };
// Statistics are stored for whole groups of this many queries.
constexpr int kStatisticsGroup = 16;

struct AttentionGradientProblem : AttentionProblem {
  HeadTensor dy, dquery, dkey, dvalue;
  float scale = 0;
  float* statistics = nullptr;  // [batch, heads, kQueryStatistics, padded_queries]
  int64_t padded_queries = 0;
  // Where there are too few keys to fill the GPU, this many blocks share the queries. Each takes `split_tiles` tiles.
  int splits = 1;
  int64_t split_tiles = 0;
  float* partial_sums = nullptr;  // [splits, 2, batch, keys, heads, padded head size], if there are several splits.
};

// One compiled tiling of one pass.
struct GradientVariant {
  int head_size = 0;   // Smaller heads are padded with zeros.
  int block_rows = 0;  // The tokens that a block owns.
  int tile_rows = 0;   // The tokens that it visits at a time.
  int blocks_per_sm = 1;
  void (*launch)(const AttentionGradientProblem& problem, const DeviceInfo& device, cudaStream_t stream) = nullptr;
};

constexpr int kMaxGradientHeadSize = 160;

// Each list is in order of head size and ends with kMaxGradientHeadSize.
struct GradientVariants {
  std::span<const GradientVariant> query_pass, key_pass;
};

// These take every problem.
GradientVariants mma_gradient_float16();
GradientVariants mma_gradient_bfloat16();
// These have the needs of wgmma_attention_float16.
GradientVariants wgmma_gradient_float16();
GradientVariants wgmma_gradient_bfloat16();

// Adds up the partial sums, in order, into dkey and dvalue.
void sum_splits(const AttentionGradientProblem& problem, DType dtype, int padded_head_size, cudaStream_t stream);

}  // namespace headrace::cuda

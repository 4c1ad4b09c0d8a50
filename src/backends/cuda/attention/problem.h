// What every attention kernel is told, and how the kernels offer themselves to the rule that chooses one.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cuda/device.h"

namespace headrace::cuda {

// [batch, tokens, heads, size] with the last axis contiguous. Strides count elements.
struct HeadTensor {
  void* data = nullptr;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;
  bool vector_rows = false;  // As Layout::has_vector_rows.
};

struct AttentionMask {
  const void* data = nullptr;  // Null if there is none.
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0, key_stride = 0;
  bool is_bool = false;
};

struct AttentionProblem {
  HeadTensor query, key, value, result;
  AttentionMask mask;
  int64_t batch = 0, heads = 0, queries = 0, keys = 0;
  int head_size = 0;
  float log2_scale = 0;  // The op's scale times log2(e): the hardware's exponential has base 2.
  bool causal = false;
};

constexpr float kLog2E = 1.4426950408889634F;

// One compiled tiling.
struct AttentionVariant {
  int head_size = 0;  // Smaller heads are padded with zeros.
  int block_queries = 0;
  int tile_keys = 0;
  void (*launch)(const AttentionProblem& problem, const DeviceInfo& device, cudaStream_t stream) = nullptr;
};

// Each list is in order of head size and ends with Attention::kMaxHeadSize.
using AttentionVariants = std::span<const AttentionVariant>;

// These take every problem.
AttentionVariants mma_attention_float16();
AttentionVariants mma_attention_bfloat16();
AttentionVariants mma_attention_float32();
// These need Hopper, vector rows, a positive scale, 32-bit token counts, and neither a mask nor causality.
AttentionVariants wgmma_attention_float16();
AttentionVariants wgmma_attention_bfloat16();
// For 16-bit problems with the same needs but Hopper. These replace the mma variants of their head sizes.
AttentionVariants plain_mma_attention(DType dtype);

}  // namespace headrace::cuda

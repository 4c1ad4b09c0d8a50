// The tiles of the mma.sync attention kernel: how they move between global and shared memory, and their products.
#pragma once

#include "backends/cuda/attention/problem.h"
#include "backends/cuda/attention/softmax.cuh"

namespace headrace::cuda {

// A block has kRowWarps x kSlices warps. Each takes kRowTiles x 16 queries and one of kSlices slices of the head.
template <class Element, int kHead, int kKeys, int kRowTileCount, int kRowWarpCount = 4, int kSliceCount = 1>
struct MmaTiling {
  using T = Element;
  static constexpr int kHeadSize = kHead;
  static constexpr int kTileKeys = kKeys;
  static constexpr int kRowTiles = kRowTileCount;
  static constexpr int kRowWarps = kRowWarpCount;
  static constexpr int kSlices = kSliceCount;
  static constexpr bool kIsPlain = false;

  static constexpr int kThreads = kWarpSize * kRowWarps * kSlices;
  static constexpr int kQueries = 16 * kRowTiles * kRowWarps;
  static constexpr int kSliceSize = kHeadSize / kSlices;
  static constexpr int kSliceBytes = kSliceSize * sizeof(T);
  // One product sums over 32 bytes of a row, whatever the type. A 16-bit row may end with half a step.
  static constexpr int kDepthSteps = kSliceBytes / 32;
  static constexpr bool kHasHalfStep = kSliceBytes % 32 != 0;
  // An odd number of vectors, so that 8 rows never share a bank.
  static constexpr int kRowBytes = kSlices * kSliceBytes | kVectorBytes;

  // A sliced head leaves no shared memory for the queries, so they only pass through the keys' and values' place.
  static constexpr bool kQueriesShareTiles = kSlices > 1;
  static constexpr bool kQueriesInRegisters = kQueriesShareTiles || kRowTiles * kDepthSteps <= 10;
  static constexpr int kValueOffset = kTileKeys * kRowBytes;
  static constexpr int kQueryOffset = kQueriesShareTiles ? 0 : 2 * kValueOffset;
  static constexpr int kExchangeOffset = 2 * kValueOffset;
  static constexpr int kSharedBytes =
      2 * kValueOffset + (kQueriesShareTiles ? kSlices * kQueries * kTileKeys * sizeof(float) : kQueries * kRowBytes);

  static_assert(kSliceBytes % (SixteenBitFloat<T> && kSlices == 1 ? kVectorBytes : 32) == 0 && kTileKeys % 16 == 0);
  static_assert(!kQueriesShareTiles || kQueries <= 2 * kTileKeys);
  static_assert(kSharedBytes <= 99 * 1024, "sm_86, sm_89 and sm_120 allow a block no more");
};

// The same tiling, for plain problems only. Without the code for the others it has registers for wider tiles.
template <class Tiling, bool kHoldsQueries>
struct Plain : Tiling {
  static constexpr bool kIsPlain = true;
  static constexpr bool kQueriesInRegisters = kHoldsQueries;
};

// copy_async where `wanted` is set, in one instruction and with no branch.
__device__ __forceinline__ void copy_async_if(bool wanted, uint32_t to_shared, const void* from_global, bool inside) {
  asm volatile(
      "{ .reg .pred wanted, outside; setp.ne.b32 wanted, %2, 0; setp.eq.b32 outside, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, outside; }" ::"r"(to_shared),
      "l"(from_global), "r"(static_cast<int>(wanted)), "r"(static_cast<int>(inside))
      : "memory");
}

// load_matrices, load_matrices_transposed and mma_16x8x16 for half a step. Lanes 0 to 15 give the addresses.
__device__ __forceinline__ void load_matrices(uint32_t (&to)[2], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(row_address)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&to)[2], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0,%1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(row_address)
               : "memory");
}

template <SixteenBitFloat T>
__device__ __forceinline__ void mma_16x8x8(float (&sums)[4], const uint32_t (&a)[2], uint32_t b) {
#define HEADRACE_MMA(type)                                                                                      \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                              \
      : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (std::is_same_v<T, __half>) {
    HEADRACE_MMA("f16");
  } else {
    HEADRACE_MMA("bf16");
  }
#undef HEADRACE_MMA
}

// The tokens of one head in global memory, which the whole block copies a tile at a time.
template <class Tiling>
class HeadRows {
  using T = typename Tiling::T;

 public:
  __device__ __forceinline__ HeadRows(const HeadTensor& tensor, int64_t batch, int64_t head, int64_t tokens, int size)
      : first_(static_cast<T*>(tensor.data) + batch * tensor.batch_stride + head * tensor.head_stride),
        stride_(tensor.token_stride),
        tokens_(tokens),
        size_(size),
        vector_rows_(tensor.vector_rows) {}

  // Starts the copy of kRows tokens, with zeros past the last token and the head's end.
  template <int kRows>
  __device__ __forceinline__ void load(std::byte* tile, int64_t first_token) const {
    visit<kRows>(
        tile, first_token,
        [](std::byte* shared, const T* global, bool inside, bool in_tile) {
          copy_async_if(in_tile, shared_address(shared), global, inside);
        },
        [](T* shared, const T* global, bool inside) { *shared = inside ? *global : T(0.0F); });
    commit_copies();
  }

  template <int kRows>
  __device__ __forceinline__ void store(std::byte* tile, int64_t first_token) const {
    visit<kRows>(
        tile, first_token,
        [](const std::byte* shared, T* global, bool inside, bool in_tile) {
          if (inside && in_tile) *reinterpret_cast<uint4*>(global) = *reinterpret_cast<const uint4*>(shared);
        },
        [](const T* shared, T* global, bool inside) {
          if (inside) *global = *shared;
        });
  }

 private:
  template <int kRows, class OnVector, class OnElement>
  __device__ __forceinline__ void visit(std::byte* tile, int64_t first_token, OnVector on_vector,
                                        OnElement on_element) const {
    const int thread = static_cast<int>(threadIdx.x);
    const int rows = static_cast<int>(min(tokens_ - first_token, int64_t{kRows}));
    T* const corner = first_ + first_token * stride_;
    if (!Tiling::kIsPlain && __builtin_expect(!vector_rows_, 0)) {
#pragma unroll 1
      for (int i = thread; i < kRows * Tiling::kHeadSize; i += Tiling::kThreads) {
        const int row = i / Tiling::kHeadSize;
        const int column = i % Tiling::kHeadSize;
        on_element(reinterpret_cast<T*>(tile + row * Tiling::kRowBytes) + column, corner + row * stride_ + column,
                   row < rows && column < size_);
      }
      return;
    }
    // A thread keeps to one column, so that its addresses differ by constants.
    constexpr int kVectorSize = kVectorBytes / sizeof(T);
    constexpr int kRowVectors = Tiling::kHeadSize / kVectorSize;
    constexpr int kPassRows = Tiling::kThreads / kRowVectors;
    const int row = threadIdx.x / kRowVectors;
    const int column = threadIdx.x % kRowVectors * kVectorSize;
    const bool has_row = Tiling::kThreads % kRowVectors == 0 || row < kPassRows;
    const int rows_left = column < size_ ? rows - row : 0;
    std::byte* const shared = tile + row * Tiling::kRowBytes + column * sizeof(T);
    auto global = reinterpret_cast<uintptr_t>(corner + row * stride_ + column);
#pragma unroll
    for (int pass = 0; pass < kRows; pass += kPassRows, global += kPassRows * sizeof(T) * stride_) {
      // Otherwise the compiler works each pass's address out afresh, in several instructions.
      asm("" : "+l"(global));
      on_vector(shared + pass * Tiling::kRowBytes, reinterpret_cast<T*>(global), pass < rows_left,
                has_row && (pass + kPassRows <= kRows || row < kRows - pass));
    }
  }

  T* first_;
  int64_t stride_;
  int64_t tokens_;
  int size_;
  bool vector_rows_;
};

// The four values of columns 8 * group to 8 * group + 7.
template <int kCount>
__device__ __forceinline__ auto& column_group(float (&values)[kCount], int group) {
  return *reinterpret_cast<float(*)[4]>(&values[4 * group]);
}

// A float32 product from three in TF32. Each operand is its upper 11 bits, which the tensor cores take by truncating,
// plus a remainder; dropping the product of the remainders leaves an error near 2^-21.
class SplitProduct {
 public:
  __device__ __forceinline__ void add(const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    const uint32_t a_remainders[] = {remainder(a[0]), remainder(a[1]), remainder(a[2]), remainder(a[3])};
    mma_16x8x8_tf32(small_, a_remainders, b0, b1);
    mma_16x8x8_tf32(large_, a, b0, b1);
    mma_16x8x8_tf32(small_, a, remainder(b0), remainder(b1));
  }

  // The tensor cores also truncate their sums, which would bias a long one; so each short one is added here, rounded.
  // An infinite operand has NaN for a remainder, which must not spoil the infinite result.
  __device__ __forceinline__ void add_to(float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += large_[i] + fminf(small_[i], 0x1p127F);
  }

 private:
  __device__ __forceinline__ static uint32_t remainder(uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffffe000U));
  }

  float large_[4] = {};
  float small_[4] = {};
};

// One warp's share of the queries, as left operands.
template <class Tiling>
class QueryFragments {
 public:
  // `corner` is the shared address of the warp's first row and its slice.
  __device__ __forceinline__ explicit QueryFragments(uint32_t corner)
      : address_(corner + threadIdx.x % 16 * Tiling::kRowBytes + threadIdx.x % kWarpSize / 16 * kVectorBytes) {
    if constexpr (Tiling::kQueriesInRegisters) {
#pragma unroll
      for (int step = 0; step < Tiling::kDepthSteps; ++step) load(step);
    }
    if constexpr (Tiling::kHasHalfStep) {
#pragma unroll
      for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
        load_matrices(half_step_[tile],
                      corner + (tile * 16 + threadIdx.x % 16) * Tiling::kRowBytes + Tiling::kDepthSteps * 32);
      }
    }
  }

  __device__ __forceinline__ const auto& at_depth(int step) {
    if constexpr (!Tiling::kQueriesInRegisters) load(step);
    return fragments_[step];
  }

  __device__ __forceinline__ const auto& half_step() const { return half_step_; }

 private:
  __device__ __forceinline__ void load(int step) {
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
      load_matrices(fragments_[step][tile], address_ + tile * 16 * Tiling::kRowBytes + step * 32);
    }
  }

  uint32_t address_;
  uint32_t fragments_[Tiling::kDepthSteps][Tiling::kRowTiles][4];
  uint32_t half_step_[Tiling::kRowTiles][2];
};

template <class Tiling>
using ScoreFragments = float[Tiling::kRowTiles][Tiling::kTileKeys / 2];
template <class Tiling>
using ResultFragments = float[Tiling::kRowTiles][Tiling::kSliceSize / 2];

// scores += queries keys^T, over the slice that starts at `keys`.
template <class Tiling>
__device__ __forceinline__ void add_scores(ScoreFragments<Tiling>& scores, QueryFragments<Tiling>& queries,
                                           const std::byte* keys) {
  using T = typename Tiling::T;
  constexpr int kGroups = Tiling::kTileKeys / 8;
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t address =
      shared_address(keys) + (lane / 16 * 8 + lane % 8) * Tiling::kRowBytes + lane / 8 % 2 * kVectorBytes;
  [[maybe_unused]] SplitProduct products[kGroups];
#pragma unroll
  for (int step = 0; step < Tiling::kDepthSteps; ++step) {
    const auto& a = queries.at_depth(step);
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      uint32_t b[4];
      load_matrices(b, address + group * 8 * Tiling::kRowBytes + step * 32);
      if constexpr (SixteenBitFloat<T>) {
#pragma unroll
        for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
          mma_16x8x16<T>(column_group(scores[tile], group), a[tile], b[0], b[1]);
          mma_16x8x16<T>(column_group(scores[tile], group + 1), a[tile], b[2], b[3]);
        }
      } else {
        products[group].add(a[0], b[0], b[1]);
        products[group + 1].add(a[0], b[2], b[3]);
      }
    }
  }
  if constexpr (Tiling::kHasHalfStep) {
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      uint32_t b[2];
      load_matrices(b, shared_address(keys) + (group * 8 + lane % 16) * Tiling::kRowBytes + Tiling::kDepthSteps * 32);
#pragma unroll
      for (int i = 0; i < 2 * Tiling::kRowTiles; ++i) {
        mma_16x8x8<T>(column_group(scores[i / 2], group + i % 2), queries.half_step()[i / 2], b[i % 2]);
      }
    }
  }
  if constexpr (!SixteenBitFloat<T>) {
    static_assert(Tiling::kRowTiles == 1);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) products[group].add_to(column_group(scores[0], group));
  }
}

// results += weights values, over the slice that starts at `values`.
template <class Tiling>
requires SixteenBitFloat<typename Tiling::T> __device__ __forceinline__ void add_weighted_values(
    ResultFragments<Tiling>& results, const ScoreFragments<Tiling>& weights, const std::byte* values) {
  using T = typename Tiling::T;
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t address = shared_address(values) + lane % 16 * Tiling::kRowBytes + lane / 16 * kVectorBytes;
#pragma unroll
  for (int step = 0; step < Tiling::kTileKeys / 16; ++step) {
    uint32_t a[Tiling::kRowTiles][4];
#pragma unroll
    for (int tile = 0; tile < Tiling::kRowTiles; ++tile) pack_columns<T>(a[tile], weights[tile], step);
#pragma unroll
    for (int group = 0; group < 2 * Tiling::kDepthSteps; group += 2) {
      uint32_t b[4];
      load_matrices_transposed(b, address + step * 16 * Tiling::kRowBytes + group * kVectorBytes);
#pragma unroll
      for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
        mma_16x8x16<T>(column_group(results[tile], group), a[tile], b[0], b[1]);
        mma_16x8x16<T>(column_group(results[tile], group + 1), a[tile], b[2], b[3]);
      }
    }
    if constexpr (Tiling::kHasHalfStep) {
      uint32_t b[2];
      load_matrices_transposed(
          b, shared_address(values) + (step * 16 + lane % 16) * Tiling::kRowBytes + Tiling::kDepthSteps * 32);
#pragma unroll
      for (int tile = 0; tile < Tiling::kRowTiles; ++tile) {
        mma_16x8x16<T>(column_group(results[tile], 2 * Tiling::kDepthSteps), a[tile], b[0], b[1]);
      }
    }
  }
}

// A TF32 product wants depths i and i + 4 where a thread has the weights of keys 2i and 2i + 1. The order of a sum's
// terms is free, so the values are read in that order too.
template <class Tiling>
requires std::is_same_v<typename Tiling::T, float> __device__ __forceinline__ void add_weighted_values(
    ResultFragments<Tiling>& results, const ScoreFragments<Tiling>& weights, const std::byte* values) {
  constexpr int kRowWords = Tiling::kRowBytes / sizeof(float);
  const uint32_t* const words =
      reinterpret_cast<const uint32_t*>(values) + first_fragment_column() * kRowWords + fragment_row(0);
#pragma unroll
  for (int group = 0; group < Tiling::kSliceSize / 8; ++group) {
    SplitProduct product;
#pragma unroll
    for (int step = 0; step < Tiling::kTileKeys / 8; ++step) {
      const float* const w = &weights[0][4 * step];
      const uint32_t a[] = {__float_as_uint(w[0]), __float_as_uint(w[2]), __float_as_uint(w[1]), __float_as_uint(w[3])};
      const uint32_t* const b = words + 8 * step * kRowWords + 8 * group;
      product.add(a, b[0], b[kRowWords]);
    }
    product.add_to(column_group(results[0], group));
  }
}

// Rounds 16 rows of results into the tile whose first row and slice start at `corner`.
template <class Tiling, int kCount>
__device__ __forceinline__ void write_results(std::byte* corner, const float (&results)[kCount]) {
  using T = typename Tiling::T;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    T* const pair = reinterpret_cast<T*>(corner + fragment_row(fragment_half(i)) * Tiling::kRowBytes) +
                    first_fragment_column() + fragment_column_offset(i);
    if constexpr (SixteenBitFloat<T>) {
      *reinterpret_cast<uint32_t*>(pair) = pack_pair<T>(results[i], results[i + 1]);
    } else {
      *reinterpret_cast<float2*>(pair) = {results[i], results[i + 1]};
    }
  }
}

}  // namespace headrace::cuda

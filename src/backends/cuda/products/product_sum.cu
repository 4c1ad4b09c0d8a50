// Fuses a product of small depth with a scale and a sum; 16-bit operands with any strides, float32 sums.
// One read and one write make 4 bytes for each element, against 2 * depth FLOPs: memory-bound up to a depth of some
// 256.
//
// A warp takes 16 rows of 64 columns, with no shared memory. It is free to choose which column and which depth each
// place of an mma stands for, and chooses so that a thread's places are neighbours in memory.
#include "backends/cuda/ampere.cuh"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/product_sum.h"
#include "ops/product_sum.h"

namespace headrace::cuda {
namespace {

constexpr int64_t kMostDepth = 256;
constexpr int kWarps = 4;
constexpr int kWarpRows = 16, kWarpColumns = 64, kStepDepth = 16;
constexpr int kRunColumns = 8, kRunDepth = 4;

// Read in runs along its inner axis.
struct Matrix {
  const uint16_t* data;
  int64_t outer_size, inner_size, outer_stride, inner_stride;
  bool has_runs;  // Each is whole, contiguous and aligned.
};

struct Problem {
  Matrix a, b, addend, result;
  int64_t depth;
  unsigned column_blocks;
  const float* scale;
};

template <int kLength>
using Run = Vector<uint16_t, kLength>;

// What lies outside the matrix is zero.
template <int kLength>
__device__ __forceinline__ Run<kLength> load_run(const Matrix& matrix, int64_t outer, int64_t inner) {
  Run<kLength> run{};
  if (outer >= matrix.outer_size || inner >= matrix.inner_size) return run;
  const uint16_t* line = matrix.data + outer * matrix.outer_stride;
  if (matrix.has_runs) return Run<kLength>::load(line + inner);
#pragma unroll
  for (int i = 0; i < kLength; ++i) {
    const uint32_t bits = inner + i < matrix.inner_size ? line[(inner + i) * matrix.inner_stride] : 0;
    run.words[i / 2] |= bits << (i % 2 * 16);
  }
  return run;
}

__device__ __forceinline__ void store_run(const Matrix& matrix, int64_t outer, int64_t inner, Run<kRunColumns> run) {
  if (outer >= matrix.outer_size || inner >= matrix.inner_size) return;
  uint16_t* line = const_cast<uint16_t*>(matrix.data) + outer * matrix.outer_stride;
  if (matrix.has_runs) return run.store(line + inner);
#pragma unroll
  for (int i = 0; i < kRunColumns; ++i) {
    if (inner + i < matrix.inner_size) line[inner + i] = run.words[i / 2] >> (i % 2 * 16);
  }
}

// This may come before the wait for the previous kernel, as L2 is coherent with whatever that still writes.
__device__ __forceinline__ void prefetch(const Matrix& matrix, int64_t outer, int64_t inner) {
  if (outer >= matrix.outer_size || inner >= matrix.inner_size) return;
  asm volatile(
      "prefetch.global.L2 [%0];" ::"l"(matrix.data + outer * matrix.outer_stride + inner * matrix.inner_stride));
}

// For each of eight neighbouring columns, four neighbouring depths.
template <bool kAlongDepth>
__device__ __forceinline__ void load_b(const Matrix& b, int64_t depth, int64_t column,
                                       Run<kRunDepth> (&to)[kRunColumns]) {
  if constexpr (kAlongDepth) {
#pragma unroll
    for (int i = 0; i < kRunColumns; ++i) to[i] = load_run<kRunDepth>(b, column + i, depth);
  } else {
#pragma unroll
    for (int pair = 0; pair < kRunDepth / 2; ++pair) {
      const auto low = load_run<kRunColumns>(b, depth + 2 * pair, column);
      const auto high = load_run<kRunColumns>(b, depth + 2 * pair + 1, column);
#pragma unroll
      for (int i = 0; i < kRunColumns; ++i) {
        to[i].words[pair] = __byte_perm(low.words[i / 2], high.words[i / 2], i % 2 == 0 ? 0x5410 : 0x7632);
      }
    }
  }
}

template <class T, bool kAlongDepth>
__global__ void __launch_bounds__(kWarps* kWarpSize) product_sum(const Problem problem) {
  allow_next_kernel();
  const int group = threadIdx.x % kWarpSize / 4;
  const int member = threadIdx.x % 4;
  const int64_t first_column = int64_t{blockIdx.x % problem.column_blocks} * kWarpColumns;
  const int64_t first_row =
      (int64_t{blockIdx.x / problem.column_blocks} * kWarps + threadIdx.x / kWarpSize) * kWarpRows;
  // Column n of mma i is first_column + n / 2 * 8 + n % 2 * 32 + i. So sum `place` of all eight is one run.
  const auto row_of = [&](int place) { return first_row + group + place / 2 * 8; };
  const auto column_of = [&](int place) { return first_column + member * kRunColumns + place % 2 * 32; };
  const int64_t b_column = first_column + group / 2 * kRunColumns + group % 2 * 32;

#pragma unroll
  for (int place = 0; place < 4; ++place) prefetch(problem.addend, row_of(place), column_of(place));
  prefetch(problem.a, row_of(member), member % 2 * kStepDepth);
  kAlongDepth ? prefetch(problem.b, b_column + 2 * member, 0) : prefetch(problem.b, threadIdx.x / 4, column_of(0));
  wait_for_previous_kernel();

  Run<kRunColumns> addends[4];
#pragma unroll
  for (int place = 0; place < 4; ++place) {
    addends[place] = load_run<kRunColumns>(problem.addend, row_of(place), column_of(place));
  }
  const float scale = problem.scale != nullptr ? *problem.scale : 1;
  float sums[kRunColumns][4] = {};
  for (int64_t step = 0; step < problem.depth; step += kStepDepth) {
    const int64_t depth = step + member * kRunDepth;
    const auto upper = load_run<kRunDepth>(problem.a, row_of(0), depth);
    const auto lower = load_run<kRunDepth>(problem.a, row_of(2), depth);
    Run<kRunDepth> b[kRunColumns];
    load_b<kAlongDepth>(problem.b, depth, b_column, b);
    const uint32_t a[4] = {upper.words[0], lower.words[0], upper.words[1], lower.words[1]};
#pragma unroll
    for (int i = 0; i < kRunColumns; ++i) mma_16x8x16<T>(sums[i], a, b[i].words[0], b[i].words[1]);
  }
#pragma unroll
  for (int place = 0; place < 4; ++place) {
    Run<kRunColumns> run;
#pragma unroll
    for (int word = 0; word < kRunColumns / 2; ++word) {
      const float2 pair = unpack_pair<T>(addends[place].words[word]);
      run.words[word] =
          pack_pair<T>(pair.x + scale * sums[2 * word][place], pair.y + scale * sums[2 * word + 1][place]);
    }
    store_run(problem.result, row_of(place), column_of(place), run);
  }
}

Matrix matrix_of(const Layout& layout, int inner_axis, int64_t run_length) {
  const int outer_axis = inner_axis == 3 ? 2 : 3;
  Matrix matrix{.outer_size = layout.shape[outer_axis],
                .inner_size = layout.shape[inner_axis],
                .outer_stride = layout.strides[outer_axis],
                .inner_stride = layout.strides[inner_axis]};
  matrix.has_runs = matrix.inner_stride == 1 && matrix.inner_size % run_length == 0 &&
                    matrix.outer_stride % run_length == 0 &&
                    layout.alignment_bytes % (run_length * size_bytes(layout.dtype)) == 0;
  return matrix;
}

}  // namespace

bool has_kernel(const MatMul& /*op*/, OperandTypes operands) {
  const TensorType& a = *operands[ProductSum::kA];
  if (size_bytes(a.dtype) != 2) return false;
  if (ProductSum::has_these(operands.size())) return a.shape[3] <= kMostDepth;
  return a.shape[3] % kRunColumns == 0 && operands[MatMul::kB]->shape[3] % kRunColumns == 0;
}

std::unique_ptr<Kernel> prepare_product_sum(const KernelSpec& spec) {
  const Layout& b = spec.operands[ProductSum::kB].value();
  const bool along_depth = b.strides[2] == 1;
  const Problem problem{.a = matrix_of(spec.operands[ProductSum::kA].value(), 3, kRunDepth),
                        .b = along_depth ? matrix_of(b, 2, kRunDepth) : matrix_of(b, 3, kRunColumns),
                        .addend = matrix_of(spec.operands[ProductSum::kAddend].value(), 3, kRunColumns),
                        .result = matrix_of(spec.result, 3, kRunColumns),
                        .depth = b.shape[2],
                        .column_blocks = static_cast<unsigned>(ceil_div(b.shape[3], kWarpColumns))};
  const auto blocks = static_cast<unsigned>(problem.column_blocks * ceil_div(spec.result.shape[2], kWarps * kWarpRows));
  const auto kernel =
      dispatch_half(b.dtype, [&]<class T>(T) { return along_depth ? product_sum<T, true> : product_sum<T, false>; });
  return make_kernel("matmul_sum", [=](const Launch& launch) {
    Problem bound = problem;
    bound.a.data = static_cast<const uint16_t*>(launch.operands[ProductSum::kA]);
    bound.b.data = static_cast<const uint16_t*>(launch.operands[ProductSum::kB]);
    bound.addend.data = static_cast<const uint16_t*>(launch.operands[ProductSum::kAddend]);
    bound.scale = static_cast<const float*>(launch.operands[ProductSum::kScale]);
    bound.result.data = static_cast<const uint16_t*>(launch.result);
    launch_kernel(kernel, blocks, kWarps * kWarpSize, 0, stream_of(launch.queue), bound);
  });
}

}  // namespace headrace::cuda

// Fuses a product of small depth with a scale and a sum; 16-bit operands with any strides, float32 sums.
// One read and one write make 4 bytes for each element, against 2 * depth FLOPs: memory-bound up to a depth of some
// 256.
//
// A warp takes 16 rows of 64 columns. It is free to choose which column and which depth each place of an mma stands
// for, and chooses so that a thread's places are neighbours in memory. Up to a depth of 32 it asks for all its operands
// before it uses any, and so waits for memory once.
#include "backends/cuda/ampere.cuh"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/product_sum.h"
#include "ops/product_sum.h"

namespace headrace::cuda {
namespace {

constexpr int64_t kMostDepth = 256;
constexpr int kWarps = 4, kBlocksPerSm = 4;
constexpr int kWarpRows = 16, kWarpColumns = 64, kStepDepth = 16, kStepsAtOnce = 2;
constexpr int kRunColumns = 8, kRunDepth = 4;

// Read in runs along its inner axis.
struct Matrix {
  const uint16_t* data;
  int64_t outer_size, inner_size, outer_stride, inner_stride;
  bool has_runs;  // Each is whole, contiguous and aligned, and every offset fits 32 bits.
};

struct Problem {
  Matrix a, b, addend, result;
  int depth;
  unsigned column_blocks;
  const float* scale;
};

template <int kLength>
using Run = Vector<uint16_t, kLength>;

// With kRuns every matrix has runs. Loads then need no branch, so that they can all be under way together.
template <bool kRuns>
using Index = std::conditional_t<kRuns, uint32_t, int64_t>;

template <bool kRuns>
__device__ __forceinline__ bool is_inside(const Matrix& matrix, Index<kRuns> outer, Index<kRuns> inner) {
  return (outer < static_cast<Index<kRuns>>(matrix.outer_size)) &
         (inner < static_cast<Index<kRuns>>(matrix.inner_size));
}

template <bool kRuns>
__device__ __forceinline__ uint16_t* address_of(const Matrix& matrix, Index<kRuns> outer, Index<kRuns> inner) {
  return const_cast<uint16_t*>(matrix.data) +
         (outer * static_cast<Index<kRuns>>(matrix.outer_stride) +
          (kRuns ? inner : inner * static_cast<Index<kRuns>>(matrix.inner_stride)));
}

// What lies outside the matrix is zero.
template <bool kRuns, int kLength>
__device__ __forceinline__ Run<kLength> load_run(const Matrix& matrix, Index<kRuns> outer, Index<kRuns> inner) {
  Run<kLength> run{};
  if (kRuns || matrix.has_runs) {
    if (is_inside<kRuns>(matrix, outer, inner)) run = Run<kLength>::load(address_of<kRuns>(matrix, outer, inner));
  } else {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const uint32_t bits =
          is_inside<kRuns>(matrix, outer, inner + i) ? *address_of<kRuns>(matrix, outer, inner + i) : 0;
      run.words[i / 2] |= bits << (i % 2 * 16);
    }
  }
  return run;
}

template <bool kRuns>
__device__ __forceinline__ void store_run(const Matrix& matrix, Index<kRuns> outer, Index<kRuns> inner,
                                          Run<kRunColumns> run) {
  if (kRuns || matrix.has_runs) {
    if (is_inside<kRuns>(matrix, outer, inner)) run.store(address_of<kRuns>(matrix, outer, inner));
  } else {
#pragma unroll
    for (int i = 0; i < kRunColumns; ++i) {
      if (!is_inside<kRuns>(matrix, outer, inner + i)) break;
      *address_of<kRuns>(matrix, outer, inner + i) = run.words[i / 2] >> (i % 2 * 16);
    }
  }
}

// This may come before the wait for the previous kernel, as L2 is coherent with whatever that still writes.
template <bool kRuns>
__device__ __forceinline__ void prefetch(const Matrix& matrix, Index<kRuns> outer, Index<kRuns> inner) {
  if (is_inside<kRuns>(matrix, outer, inner)) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address_of<kRuns>(matrix, outer, inner)));
  }
}

// For each step, a thread's share of b: four neighbouring depths of eight neighbouring columns.
template <bool kAlongDepth>
struct Patches;

template <>
struct Patches<true> {
  Run<kRunDepth> columns[kStepsAtOnce][kRunColumns];

  template <bool kRuns>
  __device__ __forceinline__ void load(const Matrix& b, int first_depth, Index<kRuns> first_column, int depth,
                                       int run) {
#pragma unroll
    for (int step = 0; step < kStepsAtOnce; ++step) {
#pragma unroll
      for (int i = 0; i < kRunColumns; ++i) {
        columns[step][i] = load_run<kRuns, kRunDepth>(b, first_column + run * kRunColumns + i,
                                                      first_depth + step * kStepDepth + depth);
      }
    }
  }

  __device__ __forceinline__ uint32_t pair_of_depths(int step, int column, int pair) const {
    return columns[step][column].words[pair];
  }
};

// By way of shared memory: neighbouring threads want different rows, and read directly these would fill the L1's time.
template <>
struct Patches<false> {
  Run<kRunColumns> rows[kStepsAtOnce][kRunDepth];

  template <bool kRuns>
  __device__ __forceinline__ void load(const Matrix& b, int first_depth, Index<kRuns> first_column, int depth,
                                       int run) {
    constexpr int kRunsInRow = kWarpColumns / kRunColumns;
    constexpr int kRowsAtOnce = kWarps * kWarpSize / kRunsInRow, kTurns = kStepsAtOnce * kStepDepth / kRowsAtOnce;
    __shared__ Run<kRunColumns> tile[kStepsAtOnce * kStepDepth][kRunsInRow];
    const auto at = [&](int row, int place) -> auto& { return tile[row][place ^ (row / kRunDepth % 4)]; };
    const int own_row = threadIdx.x / kRunsInRow, own_run = threadIdx.x % kRunsInRow;
    Run<kRunColumns> fetched[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      fetched[turn] = load_run<kRuns, kRunColumns>(b, first_depth + turn * kRowsAtOnce + own_row,
                                                   first_column + own_run * kRunColumns);
    }
    if (first_depth > 0) __syncthreads();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) at(turn * kRowsAtOnce + own_row, own_run) = fetched[turn];
    __syncthreads();
#pragma unroll
    for (int step = 0; step < kStepsAtOnce; ++step) {
#pragma unroll
      for (int i = 0; i < kRunDepth; ++i) rows[step][i] = at(step * kStepDepth + depth + i, run);
    }
  }

  __device__ __forceinline__ uint32_t pair_of_depths(int step, int column, int pair) const {
    return __byte_perm(rows[step][2 * pair].words[column / 2], rows[step][2 * pair + 1].words[column / 2],
                       column % 2 == 0 ? 0x5410 : 0x7632);
  }
};

template <class T, bool kAlongDepth, bool kRuns>
__global__ void __launch_bounds__(kWarps* kWarpSize, kRuns ? kBlocksPerSm : 1) product_sum(const Problem problem) {
  allow_next_kernel();
  using Place = Index<kRuns>;
  const int group = threadIdx.x % kWarpSize / 4;
  const int member = threadIdx.x % 4;
  const Place first_column = Place{blockIdx.x % problem.column_blocks} * kWarpColumns;
  const Place first_row = (Place{blockIdx.x / problem.column_blocks} * kWarps + threadIdx.x / kWarpSize) * kWarpRows;
  // Column n of mma i is first_column + n / 2 * 8 + n % 2 * 32 + i. So sum `place` of all eight is one run.
  const auto row_of = [&](int place) { return first_row + group + place / 2 * 8; };
  const auto column_of = [&](int place) { return first_column + member * kRunColumns + place % 2 * 32; };
  const int b_run = group / 2 + group % 2 * 4;

  prefetch<kRuns>(problem.addend, row_of(member), first_column + member % 2 * 32);
  prefetch<kRuns>(problem.a, row_of(member), member % 2 * kStepDepth);
  kAlongDepth ? prefetch<kRuns>(problem.b, first_column + b_run * kRunColumns + 2 * member, 0)
              : prefetch<kRuns>(problem.b, threadIdx.x / 4, first_column + member * 16);
  wait_for_previous_kernel();

  Run<kRunColumns> addends[4];
#pragma unroll
  for (int place = 0; place < 4; ++place) {
    addends[place] = load_run<kRuns, kRunColumns>(problem.addend, row_of(place), column_of(place));
  }
  const float scale = problem.scale != nullptr ? *problem.scale : 1;
  float sums[kRunColumns][4] = {};
#pragma unroll 1
  for (int first = 0; first < problem.depth; first += kStepsAtOnce * kStepDepth) {
    Run<kRunDepth> upper[kStepsAtOnce], lower[kStepsAtOnce];
#pragma unroll
    for (int step = 0; step < kStepsAtOnce; ++step) {
      const int depth = first + step * kStepDepth + member * kRunDepth;
      upper[step] = load_run<kRuns, kRunDepth>(problem.a, row_of(0), depth);
      lower[step] = load_run<kRuns, kRunDepth>(problem.a, row_of(2), depth);
    }
    Patches<kAlongDepth> b;
    b.template load<kRuns>(problem.b, first, first_column, member * kRunDepth, b_run);
#pragma unroll
    for (int step = 0; step < kStepsAtOnce; ++step) {
      const uint32_t a[4] = {upper[step].words[0], lower[step].words[0], upper[step].words[1], lower[step].words[1]};
#pragma unroll
      for (int i = 0; i < kRunColumns; ++i) {
        mma_16x8x16<T>(sums[i], a, b.pair_of_depths(step, i, 0), b.pair_of_depths(step, i, 1));
      }
    }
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
    store_run<kRuns>(problem.result, row_of(place), column_of(place), run);
  }
}

Matrix matrix_of(const Layout& layout, int inner_axis, int64_t run_length) {
  const int outer_axis = inner_axis == 3 ? 2 : 3;
  Matrix matrix{.outer_size = layout.shape[outer_axis],
                .inner_size = layout.shape[inner_axis],
                .outer_stride = layout.strides[outer_axis],
                .inner_stride = layout.strides[inner_axis]};
  matrix.has_runs =
      matrix.inner_stride == 1 && matrix.inner_size % run_length == 0 && matrix.outer_stride % run_length == 0 &&
      std::max(matrix.outer_size, matrix.outer_size * matrix.outer_stride + matrix.inner_size) <= INT32_MAX &&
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
                        .depth = static_cast<int>(b.shape[2]),
                        .column_blocks = static_cast<unsigned>(ceil_div(b.shape[3], kWarpColumns))};
  const auto blocks = static_cast<unsigned>(problem.column_blocks * ceil_div(spec.result.shape[2], kWarps * kWarpRows));
  const bool has_runs = problem.a.has_runs && problem.b.has_runs && problem.addend.has_runs && problem.result.has_runs;
  const auto kernel = dispatch_half(b.dtype, [&]<class T>(T) {
    if (has_runs) return along_depth ? product_sum<T, true, true> : product_sum<T, false, true>;
    return along_depth ? product_sum<T, true, false> : product_sum<T, false, false>;
  });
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

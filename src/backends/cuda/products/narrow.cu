// A Product of few columns, with its whole epilogue; 16-bit operands and float32 sums.
//
// A block takes 16 rows by 16 columns and its warps share the depth, so that all of x is on its way at once: the time
// is that of one read from L2. Operands go straight to registers. A warp is free to choose which depth and which column
// each place of an mma stands for, and chooses so that a thread's places are neighbours in memory.
#include <algorithm>

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/finish.cuh"
#include "backends/cuda/products/narrow.h"

namespace headrace::cuda {
namespace {

constexpr int kSide = 16;
constexpr int kWarps = 8;
constexpr int kLanes = 8;  // Of a vector.
constexpr int kStepDepth = 4 * kLanes;
constexpr int kStepsInFlight = 5;  // A depth of 1280 then takes one round.

// One thread's operands for a step: eight depths of two rows and of two neighbouring columns.
template <class T, bool kTurned>
struct Step {
  Vector<T> rows[2];
  uint32_t weights[kLanes];

  __device__ __forceinline__ void load(const T* const (&x)[2], const T* weight, int64_t stride, int64_t depth) {
#pragma unroll
    for (int i = 0; i < 2; ++i) rows[i] = Vector<T>::load(x[i] + depth);
    if constexpr (kTurned) {
#pragma unroll
      for (int i = 0; i < kLanes; ++i) weights[i] = Vector<T, 2>::load(weight + (depth + i) * stride).words[0];
    } else {
      const Vector<T> columns[] = {Vector<T>::load(weight + depth), Vector<T>::load(weight + stride + depth)};
      memcpy(weights, columns, sizeof weights);
    }
  }

  __device__ __forceinline__ uint32_t depth_pair(int column, int pair) const {
    if constexpr (!kTurned) return weights[kLanes / 2 * column + pair];
    return __byte_perm(weights[2 * pair], weights[2 * pair + 1], column == 0 ? 0x5410 : 0x7632);
  }

  __device__ __forceinline__ void add_to(float (&sums)[2][4]) const {
#pragma unroll
    for (int pair = 0; pair < kLanes / 2; pair += 2) {
      const uint32_t a[] = {rows[0].words[pair], rows[1].words[pair], rows[0].words[pair + 1], rows[1].words[pair + 1]};
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        mma_16x8x16<T>(sums[column], a, depth_pair(column, pair), depth_pair(column, pair + 1));
      }
    }
  }
};

// The grid is rows, columns, parts.
template <class T, bool kTurned>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2) multiply_narrow(const __grid_constant__ Product product) {
  __shared__ float4 of_warp[kWarps][2 * kWarpSize];
  const Part& part = product.parts[blockIdx.z];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t row = int64_t{blockIdx.x} * kSide + lane / 4;
  // Rows and columns past the edge repeat the last ones, and are never stored.
  const auto row_of_x = [&](int64_t index) {
    return static_cast<const T*>(product.x) + min(index, product.rows - 1) * product.x_strides.x;
  };
  const T* const x[] = {row_of_x(row), row_of_x(row + kSide / 2)};
  const int64_t column = min(int64_t{blockIdx.y * kSide + lane / 4 * 2}, part.columns - 2);
  const T* const weight = static_cast<const T*>(part.weight) + column * (kTurned ? 1 : part.weight_stride);
  begin_kernel();

  float sums[2][4] = {};
#pragma unroll 1
  for (int64_t first = warp * kStepDepth; first < product.channels; first += kStepsInFlight * kWarps * kStepDepth) {
    Step<T, kTurned> steps[kStepsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kStepsInFlight; ++i) {
      const int64_t depth = first + i * kWarps * kStepDepth + lane % 4 * kLanes;
      if (depth < product.channels) steps[i].load(x, weight, part.weight_stride, depth);
    }
#pragma unroll
    for (const auto& step : steps) step.add_to(sums);
  }

  // A thread has four neighbouring columns of each of its rows.
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    of_warp[warp][i * kWarpSize + lane] = {sums[0][2 * i], sums[1][2 * i], sums[0][2 * i + 1], sums[1][2 * i + 1]};
  }
  __syncthreads();
  const Pixel pixel{0, 0, row + warp * (kSide / 2)};
  const int64_t first_column = blockIdx.y * kSide + lane % 4 * 4;
  if (warp >= 2 || pixel.x >= product.rows || first_column >= part.columns) return;
  finish_columns<T, 4>(product, part, pixel, first_column, [&](int64_t, float(&to)[4]) {
#pragma unroll
    for (const auto& partial : of_warp) {
      const float4 quad = partial[threadIdx.x];
      to[0] += quad.x;
      to[1] += quad.y;
      to[2] += quad.z;
      to[3] += quad.w;
    }
  });
}

}  // namespace

std::unique_ptr<Kernel> try_narrow_product(const ProductSpec& spec) {
  constexpr int64_t kMostColumns = 32;
  // Each block reads its own copy of both operands from L2. Beyond this, wider tiles are faster even if half empty.
  constexpr int64_t kMostReadBytes = 48 << 20;
  Product product = describe(spec);
  if (size_bytes(product.dtype) != 2 || product.gated || !product.has_vectors || !spec.x.has_vector_rows() ||
      product.rows != product.width.output) {
    return nullptr;
  }
  int64_t columns = 0;
  for (int index = 0; index < product.part_count; ++index) {
    const Layout& weight = spec.parts[index].weight.layout;
    if (!product.turned_weights && !weight.has_vector_rows()) return nullptr;
    product.parts[index].weight_stride = weight.strides[product.turned_weights ? 3 : spec.batched ? 2 : 0];
    columns = std::max(columns, product.parts[index].columns);
  }
  const int64_t row_blocks = ceil_div(product.rows, kSide);
  const int64_t column_blocks = ceil_div(columns, kSide);
  const int64_t read_bytes = row_blocks * column_blocks * product.part_count * 2 * kSide * product.channels * 2;
  if (columns > kMostColumns || read_bytes > kMostReadBytes) return nullptr;

  const auto kernel = dispatch_half(product.dtype, [&]<class T>(T) {
    return product.turned_weights ? multiply_narrow<T, true> : multiply_narrow<T, false>;
  });
  const std::string_view name = spec.batched                    ? "matmul_narrow"
                                : spec.op_name == Linear::kName ? "linear_narrow"
                                                                : "grouped_linear_narrow";
  return make_kernel(name, [=](const Launch& launch) {
    launch_kernel(kernel, dim3(row_blocks, column_blocks, product.part_count), kWarps * kWarpSize, 0,
                  stream_of(launch.queue), bind(product, spec, launch));
  });
}

}  // namespace headrace::cuda

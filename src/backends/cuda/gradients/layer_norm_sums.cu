// The sums behind the gradients of a layer norm's bias and weight, a block for each part; float32 arithmetic.
// Teams first measure a batch of rows, and then threads go down its columns. x is read three times, the last two from
// the cache, and dy once: bound by memory, or when small by the latency of the two phases.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/gradients/gradients.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBatchRows = 512;
constexpr int kLoadsInFlight = 5;

struct Problem {
  int64_t rows, width, part_rows, x_stride, dy_stride, part_stride, plane_stride;
  float epsilon;
  bool centered;
  int team_size;  // At most a warp.
  int columns;    // Vectors side by side in the second phase.
};

// Calls visit(load(i), i) for i = first, first + step, ... below `end`, with several loads under way at once.
template <class Index, class Load, class Visit>
__device__ __forceinline__ void stream(Index first, int step, Index end, Load load, Visit visit) {
#pragma unroll 1
  for (; first < end; first += kLoadsInFlight * step) {
    decltype(load(first)) loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * step < end) loaded[i] = load(first + i * step);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * step < end) visit(loaded[i], first + i * step);
    }
  }
}

// Leaves each row's mean and inverse deviation in `scales`.
template <class T, int kLanes>
__device__ __forceinline__ void measure_rows(const Problem& problem, const T* x, int rows, float2* scales) {
  const int member = threadIdx.x & (problem.team_size - 1);
  const float share = 1 / static_cast<float>(problem.width);
#pragma unroll 1
  for (int first = 0; first < rows; first += kThreads / problem.team_size) {
    const int row = first + threadIdx.x / problem.team_size;
    const auto row_mean = [&](auto term) {
      float sums[kLanes] = {};
      stream<int64_t>(
          member * kLanes, problem.team_size * kLanes, row < rows ? problem.width : 0,
          [&](int64_t channel) { return Vector<T, kLanes>::load(x + row * problem.x_stride + channel); },
          [&](const Vector<T, kLanes>& vector, int64_t) {
            float values[kLanes];
            vector.unpack(values);
#pragma unroll
            for (int i = 0; i < kLanes; ++i) sums[i] += term(values[i]);
          });
      float total = 0;
      for (const float sum : sums) total += sum;
      return reduce_lanes(total, problem.team_size, Plus{}) * share;
    };
    const float mean = problem.centered ? row_mean([](float value) { return value; }) : 0;
    const float variance = row_mean([&](float value) { return (value - mean) * (value - mean); });
    if (row < rows && member == 0) scales[row] = {mean, rsqrtf(variance + problem.epsilon)};
  }
}

template <class T, int kLanes>
__global__ void __launch_bounds__(kThreads, 1)
    layer_norm_sums(Problem problem, const T* x, const T* dy, float* result) {
  using Packed = Vector<T, kLanes>;
  struct Pair {
    Packed x, dy;
  };
  __shared__ float2 scales[kBatchRows];
  __shared__ Vector<float, kLanes> of_thread[2][kThreads];
  const int64_t first_row = blockIdx.x * problem.part_rows;
  const int64_t end_row = min(first_row + problem.part_rows, problem.rows);
  const int lines = kThreads / problem.columns, line = threadIdx.x / problem.columns;
  const int span = problem.columns * kLanes, own_channel = threadIdx.x % problem.columns * kLanes;
  result += blockIdx.x * problem.part_stride;
  begin_kernel();

#pragma unroll 1
  for (int64_t batch = first_row; batch < end_row; batch += kBatchRows) {
    const int rows = min(end_row - batch, int64_t{kBatchRows});
    measure_rows<T, kLanes>(problem, x + batch * problem.x_stride, rows, scales);
#pragma unroll 1
    for (int64_t first_channel = 0; first_channel < problem.width; first_channel += span) {
      __syncthreads();
      const int64_t channel = first_channel + own_channel;
      Vector<float, kLanes> sums[2] = {};
      stream<int>(
          line, lines, line < lines && channel < problem.width ? rows : 0,
          [&](int row) {
            return Pair{Packed::load(x + (batch + row) * problem.x_stride + channel),
                        Packed::load(dy + (batch + row) * problem.dy_stride + channel)};
          },
          [&](const Pair& pair, int row) {
            float values[kLanes], gradients[kLanes];
            pair.x.unpack(values);
            pair.dy.unpack(gradients);
            const float2 scale = scales[row];
#pragma unroll
            for (int i = 0; i < kLanes; ++i) {
              sums[0].words[i] += gradients[i];
              sums[1].words[i] += gradients[i] * ((values[i] - scale.x) * scale.y);
            }
          });
      of_thread[0][threadIdx.x] = sums[0];
      of_thread[1][threadIdx.x] = sums[1];
      __syncthreads();
      const int channels = min(problem.width - first_channel, int64_t{span});
      for (int i = threadIdx.x; i < 2 * channels; i += kThreads) {
        const int plane = i >= channels, within = i - plane * channels;
        float* to = result + plane * problem.plane_stride + first_channel + within;
        float total = batch == first_row ? 0 : *to;
        for (int j = 0; j < min(lines, rows); ++j)
          total += reinterpret_cast<const float*>(of_thread[plane])[j * span + within];
        *to = total;
      }
    }
  }
}

template <class T, int kLanes>
std::unique_ptr<Kernel> prepare_sums(const LayerNormSums& op, const KernelSpec& spec) {
  const Layout& x = *spec.operands[LayerNormSums::kX];
  const int64_t vectors = x.shape[1] / kLanes;
  const Problem problem{.rows = x.shape[0],
                        .width = x.shape[1],
                        .part_rows = std::min(op.part_rows, x.shape[0]),
                        .x_stride = x.strides[0],
                        .dy_stride = spec.operands[LayerNormSums::kDy]->strides[0],
                        .part_stride = spec.result.strides[0],
                        .plane_stride = spec.result.strides[1],
                        .epsilon = op.epsilon,
                        .centered = op.centered,
                        .team_size = std::min(team_size_for(vectors, kLoadsInFlight), kWarpSize),
                        .columns = static_cast<int>(std::min<int64_t>(vectors, kThreads))};
  return make_kernel(kLanes > 1 ? "layer_norm_sums_vectors" : "layer_norm_sums_elements", [=](const Launch& launch) {
    launch_kernel(layer_norm_sums<T, kLanes>, blocks_for(problem.rows, problem.part_rows), kThreads, 0,
                  stream_of(launch.queue), problem, static_cast<const T*>(launch.operands[LayerNormSums::kX]),
                  static_cast<const T*>(launch.operands[LayerNormSums::kDy]), static_cast<float*>(launch.result));
  });
}

}  // namespace

std::unique_ptr<Kernel> prepare(const LayerNormSums& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const Layout& x = *spec.operands[LayerNormSums::kX];
  const bool vectors = x.has_vector_rows() && spec.operands[LayerNormSums::kDy]->has_vector_rows();
  return dispatch_float(
      x.dtype, [&]<class T>(T) { return (vectors ? prepare_sums<T, kVectorLanes<T>> : prepare_sums<T, 1>)(op, spec); });
}

}  // namespace headrace::cuda

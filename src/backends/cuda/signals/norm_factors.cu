// The statistics of an instance norm, with its style folded in. A thread adds up a few rows in float32, about the first
// of them, and all else is float64 about the channel's first element. Memory-bound: x is read once. A long sequence is
// cut into strips, whose sums a second launch adds in a fixed order.
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/launch.cuh"

namespace headrace::cuda {
namespace {

// A block's lanes take neighbouring channels, and its warps take rows in turn.
constexpr int kWarps = 16;
constexpr int kThreadRows = 32;
constexpr int kStripRows = kWarps * kThreadRows;

struct Sums {
  double plain, squared;
};

struct Strided {
  const float* data;
  int64_t batch_stride, stride;
};

struct Problem {
  Strided x, gain, shift;
  float* result;
  int64_t result_batch_stride, result_row_stride;
  Sums* strip_sums;  // [batch, strips, channels]
  int64_t length, channels;
  unsigned strips, channel_blocks;
  NormFactors op;
};

// Only the first warp gets the total.
__device__ __forceinline__ Sums add_over_warps(Sums own) {
  __shared__ Sums all[kWarps][kWarpSize];
  all[threadIdx.y][threadIdx.x] = own;
  __syncthreads();
  for (int warp = 1; threadIdx.y == 0 && warp < kWarps; ++warp) {
    own.plain += all[warp][threadIdx.x].plain;
    own.squared += all[warp][threadIdx.x].squared;
  }
  return own;
}

__device__ __forceinline__ void write_factors(const Problem& p, int64_t sample, int64_t channel, Sums total) {
  const auto style = [&](const Strided& from) {
    return from.data != nullptr ? from.data[sample * from.batch_stride + channel * from.stride] : 0.F;
  };
  const float gain = p.op.base_gain + style(p.gain);
  const float shift = style(p.shift);
  const double move = total.plain / static_cast<double>(p.length);
  const auto variance = static_cast<float>(total.squared / static_cast<double>(p.length) - move * move);
  float* factors = p.result + sample * p.result_batch_stride + channel;
  factors[NormFactors::kMean * p.result_row_stride] =
      static_cast<float>(p.x.data[sample * p.x.batch_stride + channel] + move);
  factors[NormFactors::kFactor * p.result_row_stride] = gain / sqrtf((variance < 0 ? 0 : variance) + p.op.epsilon);
  factors[NormFactors::kOffset * p.result_row_stride] = shift;
}

__global__ void __launch_bounds__(kWarps* kWarpSize) measure_strips(const __grid_constant__ Problem p) {
  begin_kernel();
  const int64_t channel = int64_t{blockIdx.x % p.channel_blocks} * kWarpSize + threadIdx.x;
  const int64_t strip = blockIdx.x / p.channel_blocks % p.strips;
  const int64_t sample = blockIdx.x / p.channel_blocks / p.strips;
  const int64_t first_row = strip * kStripRows + threadIdx.y;
  Sums sums{};
  if (channel < p.channels && first_row < p.length) {
    const float* line = p.x.data + sample * p.x.batch_stride + channel;
    const int rows = static_cast<int>(std::min<int64_t>(+kThreadRows, ceil_div(p.length - first_row, kWarps)));
    float values[kThreadRows];
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) values[i] = line[(first_row + (i < rows ? i : 0) * kWarps) * p.x.stride];
    float plain = 0;
    float squared = 0;
#pragma unroll
    for (int i = 1; i < kThreadRows; ++i) {
      const float difference = values[i] - values[0];
      plain += difference;
      squared += difference * difference;
    }
    const double move = static_cast<double>(values[0]) - line[0];
    sums = {plain + rows * move, squared + move * (2.0 * plain + rows * move)};
  }
  sums = add_over_warps(sums);
  if (threadIdx.y > 0 || channel >= p.channels) return;
  if (p.strips == 1) return write_factors(p, sample, channel, sums);
  p.strip_sums[(sample * p.strips + strip) * p.channels + channel] = sums;
}

__global__ void __launch_bounds__(kWarps* kWarpSize) add_strips(const __grid_constant__ Problem p) {
  begin_kernel();
  const int64_t channel = int64_t{blockIdx.x % p.channel_blocks} * kWarpSize + threadIdx.x;
  const int64_t sample = blockIdx.x / p.channel_blocks;
  Sums sums{};
  for (int64_t strip = threadIdx.y; channel < p.channels && strip < p.strips; strip += kWarps) {
    const Sums part = p.strip_sums[(sample * p.strips + strip) * p.channels + channel];
    sums = {sums.plain + part.plain, sums.squared + part.squared};
  }
  sums = add_over_warps(sums);
  if (threadIdx.y == 0 && channel < p.channels) write_factors(p, sample, channel, sums);
}

}  // namespace

std::unique_ptr<Kernel> prepare(const NormFactors& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const auto strided = [&](size_t operand) {
    const std::optional<Layout>& layout = spec.operands[operand];
    return layout ? Strided{nullptr, layout->strides[0], layout->strides[1]} : Strided{};
  };
  const Shape& shape = spec.operands[NormFactors::kX]->shape;
  const Problem problem{.x = strided(NormFactors::kX),
                        .gain = strided(NormFactors::kGain),
                        .shift = strided(NormFactors::kShift),
                        .result_batch_stride = spec.result.strides[0],
                        .result_row_stride = spec.result.strides[1],
                        .length = shape[1],
                        .channels = shape[2],
                        .strips = static_cast<unsigned>(ceil_div(shape[1], kStripRows)),
                        .channel_blocks = static_cast<unsigned>(ceil_div(shape[2], kWarpSize)),
                        .op = op};
  const auto run = [problem, blocks = static_cast<unsigned>(shape[0] * problem.channel_blocks)](const Launch& launch) {
    Problem p = problem;
    p.x.data = static_cast<const float*>(launch.operands[NormFactors::kX]);
    p.gain.data = static_cast<const float*>(launch.operands[NormFactors::kGain]);
    p.shift.data = static_cast<const float*>(launch.operands[NormFactors::kShift]);
    p.result = static_cast<float*>(launch.result);
    p.strip_sums = static_cast<Sums*>(launch.scratch);
    launch_kernel(measure_strips, blocks * p.strips, dim3(kWarpSize, kWarps), 0, stream_of(launch.queue), p);
    if (p.strips > 1) launch_kernel(add_strips, blocks, dim3(kWarpSize, kWarps), 0, stream_of(launch.queue), p);
  };
  return make_kernel("norm_factors", run, problem.strips > 1 ? shape[0] * problem.strips * shape[2] * sizeof(Sums) : 0);
}

}  // namespace headrace::cuda

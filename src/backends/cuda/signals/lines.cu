// The ops that make an excitation signal: noise, running sums and linear resizing. Any strides. All are small, and
// bound by the time of a launch, or by one thread's walk along a line.
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/noise.h"

namespace headrace::cuda {
namespace {

// [outer, length, inner] in and out. AxisValues count from the innermost axis, so 1 is the length's either way.
struct Lines {
  IndexSpace items;
  AxisValues x_strides, y_strides;
  int64_t length;  // Of x.

  Lines(const KernelSpec& spec, int64_t items_in_line)
      : items({spec.result.shape[0], items_in_line, spec.result.shape[2]}),
        x_strides(AxisValues::from(spec.operands[0]->strides)),
        y_strides(AxisValues::from(spec.result.strides)),
        length(spec.operands[0]->shape[1]) {}
};

template <class T, class Sum>
__global__ void __launch_bounds__(kItemThreads) cumulative_sum(const __grid_constant__ Lines lines, const T* x, T* y) {
  constexpr int kLoadsAtOnce = 16;
  begin_kernel();
  if (thread_number() >= lines.items.count()) return;
  const AxisValues start = lines.items.coordinates(thread_number());
  x += lines.items.offset(start, lines.x_strides);
  y += lines.items.offset(start, lines.y_strides);
  Sum sum = 0;
  for (int64_t first = 0; first < lines.length; first += kLoadsAtOnce) {
    T values[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i)
      values[i] = first + i < lines.length ? x[(first + i) * lines.x_strides.values[1]] : 0;
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      sum += values[i];
      if (first + i < lines.length) y[(first + i) * lines.y_strides.values[1]] = static_cast<T>(sum);
    }
  }
}

// No multiplication is fused with an addition, so that the bits are the CPU's.
__global__ void __launch_bounds__(kItemThreads)
    resize_linear(const __grid_constant__ Lines lines, ResizeLinear op, const float* x, float* y) {
  begin_kernel();
  if (thread_number() >= lines.items.count()) return;
  AxisValues at = lines.items.coordinates(thread_number());
  y += lines.items.offset(at, lines.y_strides);
  const int64_t last = lines.length - 1;
  const float scaled = __fdiv_rn((static_cast<float>(at.values[1]) + op.centre) * op.multiplier, op.divisor);
  const float place = fminf(fmaxf(scaled - op.centre, 0), static_cast<float>(last));
  at.values[1] = std::min(static_cast<int64_t>(place), last);
  const float share = place - static_cast<float>(at.values[1]);
  x += lines.items.offset(at, lines.x_strides);
  *y = __fmul_rn(1 - share, x[0]) + __fmul_rn(share, x[at.values[1] < last ? lines.x_strides.values[1] : 0]);
}

__global__ void __launch_bounds__(kItemThreads) noise(Noise op, const int64_t* seed, float* y) {
  begin_kernel();
  float numbers[4];
  draw_quad(op, *seed, thread_number(), numbers);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (4 * thread_number() + i < op.length) y[4 * thread_number() + i] = numbers[i];
  }
}

template <class T, class Sum>
std::unique_ptr<Kernel> make_cumulative_sum(const KernelSpec& spec) {
  return make_kernel("cumulative_sum", [lines = Lines(spec, 1)](const Launch& launch) {
    launch_kernel(cumulative_sum<T, Sum>, blocks_for(lines.items.count()), kItemThreads, 0, stream_of(launch.queue),
                  lines, static_cast<const T*>(launch.operands[0]), static_cast<T*>(launch.result));
  });
}

}  // namespace

std::unique_ptr<Kernel> prepare(const CumulativeSum& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  if (spec.result.dtype == DType::kInt64) return make_cumulative_sum<int64_t, uint64_t>(spec);
  return op.wide ? make_cumulative_sum<float, double>(spec) : make_cumulative_sum<float, float>(spec);
}

std::unique_ptr<Kernel> prepare(const ResizeLinear& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  return make_kernel("resize_linear", [op, lines = Lines(spec, op.size)](const Launch& launch) {
    launch_kernel(resize_linear, blocks_for(lines.items.count()), kItemThreads, 0, stream_of(launch.queue), lines, op,
                  static_cast<const float*>(launch.operands[0]), static_cast<float*>(launch.result));
  });
}

std::unique_ptr<Kernel> prepare(const Noise& op, const KernelSpec& /*spec*/, const DeviceInfo& /*device*/) {
  return make_kernel("noise", [op](const Launch& launch) {
    launch_kernel(noise, blocks_for(ceil_div(op.length, 4)), kItemThreads, 0, stream_of(launch.queue), op,
                  static_cast<const int64_t*>(launch.operands[0]), static_cast<float*>(launch.result));
  });
}

}  // namespace headrace::cuda

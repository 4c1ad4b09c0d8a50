// The choice of a 1D convolution's kernel, and the plain one that takes any: one result for each thread, in float32,
// with the whole prologue and epilogue. The depthwise convolutions that it is meant for are bound by their launch.
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/signals/conv1d_problem.cuh"

namespace headrace::cuda {
namespace {

template <class T>
Sequences<T> sequences_of(const std::optional<Layout>& layout) {
  if (!layout) return {};
  const auto stride = [&](size_t axis) { return layout->shape[axis] > 1 ? layout->strides[axis] : 0; };
  return {nullptr, stride(0), stride(1), layout->alignment_bytes == kVectorBytes && (stride(0) | stride(1)) % 4 == 0};
}

struct PlainDivisors {
  Divisor out, result_length, phases, group_outs;
  int64_t group_ins;
};

__global__ void __launch_bounds__(kItemThreads)
    conv1d_plain(const __grid_constant__ Conv1dProblem p, const __grid_constant__ PlainDivisors divisors) {
  begin_kernel();
  int64_t sample = thread_number();
  const int64_t out = divisors.out.divide(sample);
  const int64_t position = divisors.result_length.divide(sample);
  if (sample >= p.batch) return;
  int64_t window = position + p.phases.crop;
  const int64_t phase = divisors.phases.divide(window);
  int64_t group = out;
  divisors.group_outs.divide(group);
  float sum = p.bias != nullptr ? p.bias[out] : 0;
  for (int64_t in = 0; in < divisors.group_ins; ++in) {
    const int64_t channel = group * divisors.group_ins + in;
    const ChannelSteps steps = p.steps_for(sample, channel);
    for (int64_t tap = 0; tap < p.phases.taps; ++tap) {
      const int64_t row = window * p.phases.stride + tap * p.phases.dilation - p.phases.pad;
      const int64_t weight_tap = p.phases.weight_tap(phase, tap);
      if (row < 0 || row >= p.length || weight_tap < 0) continue;
      sum += p.prologue(*p.x.at(sample, row, channel), steps) * p.weight_at(out, in, weight_tap);
    }
  }
  sum = activate(p.activation, sum);
  if (p.residual.data != nullptr) sum += *p.residual.at(sample, position, out);
  if (p.addend.data != nullptr) sum += *p.addend.at(sample, position, out);
  *p.result.at(sample, position, out) = sum * p.scale;
}

}  // namespace

Conv1dProblem::Conv1dProblem(const Conv1d& op, const KernelSpec& spec)
    : phases(op, spec.operands[Conv1d::kWeight]->shape[2], spec.result.shape[1]),
      batch(spec.result.shape[0]),
      length(spec.operands[Conv1d::kX]->shape[1]),
      result_length(spec.result.shape[1]),
      in(spec.operands[Conv1d::kX]->shape[2]),
      out(spec.result.shape[2]),
      x(sequences_of<const float>(spec.operands[Conv1d::kX])),
      factors(sequences_of<const float>(spec.operands[Conv1d::kFactors])),
      residual(sequences_of<const float>(spec.operands[Conv1d::kResidual])),
      addend(sequences_of<const float>(spec.operands[Conv1d::kAddend])),
      result(sequences_of<float>(spec.result)),
      negative_slope(op.negative_slope),
      scale(op.scale),
      activation(op.activation),
      allow_tf32(op.allow_tf32) {
  std::copy_n(spec.operands[Conv1d::kWeight]->strides.begin(), 3, weight_strides);
}

Conv1dProblem Conv1dProblem::bound_to(const Launch& launch) const {
  const auto address = [&](size_t operand) { return static_cast<const float*>(launch.operands[operand]); };
  Conv1dProblem bound = *this;
  bound.x.data = address(Conv1d::kX);
  bound.weight = address(Conv1d::kWeight);
  bound.bias = address(Conv1d::kBias);
  bound.factors.data = address(Conv1d::kFactors);
  bound.frequency = address(Conv1d::kFrequency);
  bound.amplitude = address(Conv1d::kAmplitude);
  bound.residual.data = address(Conv1d::kResidual);
  bound.addend.data = address(Conv1d::kAddend);
  bound.result.data = static_cast<float*>(launch.result);
  return bound;
}

std::unique_ptr<Kernel> prepare(const Conv1d& op, const KernelSpec& spec, const DeviceInfo& device) {
  if (std::unique_ptr<Kernel> kernel = make_conv1d_mma(op, spec, device)) return kernel;
  const Conv1dProblem problem(op, spec);
  const PlainDivisors divisors{Divisor(problem.out), Divisor(problem.result_length), Divisor(problem.phases.count),
                               Divisor(problem.out / op.groups), problem.in / op.groups};
  return make_kernel("conv1d_plain", [=, results = spec.result.elements()](const Launch& launch) {
    launch_kernel(conv1d_plain, blocks_for(results), kItemThreads, 0, stream_of(launch.queue), problem.bound_to(launch),
                  divisors);
  });
}

}  // namespace headrace::cuda

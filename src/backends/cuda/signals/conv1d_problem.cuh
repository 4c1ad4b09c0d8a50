// A Conv1d as its kernels see it, with its prologue and epilogue.
#pragma once

#include "backends/conv1d_phases.h"
#include "backends/cuda/device.h"
#include "backends/cuda/elements.cuh"

namespace headrace::cuda {

// [batch, length, channels] with contiguous channels. Null for an operand that is left out.
template <class T>
struct Sequences {
  T* data = nullptr;
  int64_t batch_stride = 0, row_stride = 0;
  bool has_quads = false;  // Every row is made of aligned 16-byte vectors, but for the last few channels.

  __device__ __forceinline__ T* at(int64_t sample, int64_t row, int64_t channel) const {
    return data + sample * batch_stride + row * row_stride + channel;
  }
};

// The prologue's numbers for one channel.
struct ChannelSteps {
  float mean = 0, factor = 1, offset = 0, half_turns = 0, amplitude = 0;
};

struct Conv1dProblem {
  Conv1dPhases phases;
  int64_t batch, length, result_length, in, out;
  Sequences<const float> x, factors, residual, addend;
  Sequences<float> result;
  const float *weight = nullptr, *bias = nullptr, *frequency = nullptr, *amplitude = nullptr;
  int64_t weight_strides[3];
  float negative_slope, scale;
  Activation activation;
  bool allow_tf32;

  Conv1dProblem(const Conv1d& op, const KernelSpec& spec);
  Conv1dProblem bound_to(const Launch& launch) const;

  __device__ __forceinline__ float weight_at(int64_t out_channel, int64_t in_channel, int64_t tap) const {
    return weight[out_channel * weight_strides[0] + in_channel * weight_strides[1] + tap * weight_strides[2]];
  }

  __device__ __forceinline__ ChannelSteps steps_for(int64_t sample, int64_t channel) const {
    ChannelSteps steps;
    if (factors.data != nullptr) {
      steps.mean = *factors.at(sample, NormFactors::kMean, channel);
      steps.factor = *factors.at(sample, NormFactors::kFactor, channel);
      steps.offset = *factors.at(sample, NormFactors::kOffset, channel);
    }
    if (frequency != nullptr) {
      steps.half_turns = frequency[channel] * 0.318309886F;
      steps.amplitude = amplitude[channel];
    }
    return steps;
  }

  __device__ __forceinline__ float prologue(float u, const ChannelSteps& steps) const {
    u = fmaf(u - steps.mean, steps.factor, steps.offset);
    if (frequency != nullptr) {
      // The fit of sin(pi * x) / x is good to 2e-8 on the half turn around zero.
      const float turned = u * steps.half_turns;
      const float rest = turned - rintf(turned);
      const float s = rest * rest;
      const float sine =
          rest * (3.14159264F + s * (-5.16771008F + s * (2.55007744F + s * (-0.598290815F + s * 0.077656776F))));
      u = fmaf(steps.amplitude, sine * sine, u);
    }
    return u < 0 ? u * negative_slope : u;
  }
};

// Null where the convolution has groups, or its windows are too long for shared memory.
std::unique_ptr<Kernel> make_conv1d_mma(const Conv1d& op, const KernelSpec& spec, const DeviceInfo& device);

}  // namespace headrace::cuda

// What the layer norm and the group norm share: their tensors, and a kernel for the cases that have no faster one.
#pragma once

#include "backends/cuda/elements.cuh"
#include "backends/cuda/launch.cuh"
#include "ops/norms.h"

namespace headrace::cuda {

static_assert(size_t{GroupNorm::kWeight} == LayerNorm::kWeight && size_t{GroupNorm::kBias} == LayerNorm::kBias);

template <class T>
struct NormTensors {
  const T* x;
  const void *weight, *bias;  // Either may be null. They are T or float32.
  const float* moments;       // Null unless they are given.
  T* result;

  explicit NormTensors(const Launch& launch)
      : x(static_cast<const T*>(operand(launch, GroupNorm::kX))),
        weight(operand(launch, GroupNorm::kWeight)),
        bias(operand(launch, GroupNorm::kBias)),
        moments(static_cast<const float*>(operand(launch, GroupNorm::kMoments))),
        result(static_cast<T*>(launch.result)) {}

  static const void* operand(const Launch& launch, size_t index) {
    return index < launch.operands.size() ? launch.operands[index] : nullptr;
  }
};

// Of a set of elements. Unlike sums of squares, these lose nothing when the mean is far larger than the deviation.
struct alignas(16) Moments {
  float count, mean, squared_deviations;
};

// How a tensor of GroupMoments lies, in elements.
struct MomentsLayout {
  int strips;
  int64_t image_stride, strip_stride, group_stride;

  static MomentsLayout of(const Layout& layout) {
    return {static_cast<int>(layout.shape[1]), layout.strides[0], layout.strides[1], layout.strides[2]};
  }
  __device__ __forceinline__ Moments load(const float* tensor, int64_t image, int strip, int64_t group) const {
    const float* from = tensor + image * image_stride + strip * strip_stride + group * group_stride;
    const float count = from[GroupMoments::kCount];
    return {count, from[GroupMoments::kMean], count * from[GroupMoments::kVariance]};
  }
  __device__ __forceinline__ void store(float* tensor, int64_t image, int64_t group, const Moments& moments) const {
    float* to = tensor + image * image_stride + group * group_stride;
    to[GroupMoments::kCount] = moments.count;
    to[GroupMoments::kMean] = moments.mean;
    to[GroupMoments::kVariance] = relu(moments.squared_deviations / moments.count);
  }
};

enum class NormWork : uint8_t {
  kWhole,
  kMeasure,    // The result is the moments.
  kNormalise,  // By moments that are given.
};

// Neighbouring values of a weight or a bias of type W, still packed, so that they can be loaded early at little cost.
template <class W, int kLanes>
struct ChannelValues {
  static constexpr int kPartLanes = std::min(kLanes, kVectorLanes<W>);
  using Part = Vector<W, kPartLanes>;
  Part parts[kLanes / kPartLanes];

  __device__ __forceinline__ static ChannelValues load(const void* row, int64_t channel, float if_null) {
    float defaults[kPartLanes];
    for (float& value : defaults) value = if_null;
    ChannelValues values;
#pragma unroll
    for (int i = 0; i < kLanes / kPartLanes; ++i) {
      values.parts[i] = Part::pack(defaults);
      if (row != nullptr) values.parts[i] = Part::load(static_cast<const W*>(row) + channel + i * kPartLanes);
    }
    return values;
  }

  __device__ __forceinline__ void unpack(float (&values)[kLanes]) const {
#pragma unroll
    for (int i = 0; i < kLanes / kPartLanes; ++i) {
      float part[kPartLanes];
      parts[i].unpack(part);
#pragma unroll
      for (int lane = 0; lane < kPartLanes; ++lane) values[i * kPartLanes + lane] = part[lane];
    }
  }
};

template <class W, int kLanes>
struct Affine {
  ChannelValues<W, kLanes> weight, bias;

  __device__ __forceinline__ static Affine load(const auto& tensors, int64_t channel) {
    using Values = ChannelValues<W, kLanes>;
    return {Values::load(tensors.weight, channel, 1), Values::load(tensors.bias, channel, 0)};
  }

  // A model's weights are not in the cache when their turn comes. This reads no value, so it may come before
  // wait_for_previous_kernel().
  __device__ __forceinline__ static void prefetch(const auto& tensors, int64_t channel) {
    for (const void* row : {tensors.weight, tensors.bias}) {
      if (row != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const W*>(row) + channel));
    }
  }
};

// Whether any of the `count` operands from `first` on, a norm's weight and bias, is float32.
inline bool has_wide_affine(const KernelSpec& spec, size_t first, size_t count) {
  for (const std::optional<Layout>& row : spec.operands.subspan(first, count)) {
    if (row && row->dtype == DType::kFloat32) return true;
  }
  return false;
}

// Calls `body` with a value of x's type and one of the weight's.
auto dispatch_norm(DType dtype, bool wide_affine, auto body) {
  return dispatch_float(dtype, [&]<class T>(T x) { return wide_affine ? body(x, float{}) : body(x, x); });
}

inline bool all_have_vector_rows(const KernelSpec& spec) {
  for (const std::optional<Layout>& operand : spec.operands) {
    if (operand && !operand->has_vector_rows()) return false;
  }
  return spec.result.has_vector_rows();
}

// In elements.
struct ImageStrides {
  int64_t image, position;
};

// A layer norm is this with one position and one group in each image.
struct NormProblem {
  int64_t images, positions, groups, group_channels;
  ImageStrides x, result;
  float epsilon;
  bool centered;
  Activation activation;
  bool unit_length = false;
  NormWork work = NormWork::kWhole;
  MomentsLayout moments{};
  bool wide_affine = false;

  // What the centred values are multiplied by.
  __device__ __forceinline__ float scale(float variance) const {
    if (!unit_length) return rsqrtf(variance + epsilon);
    return 1 / max_or_nan(sqrtf(variance * static_cast<float>(group_channels)), epsilon);
  }
};

std::unique_ptr<Kernel> prepare_general_norm(std::string_view name, DType dtype, const NormProblem& problem);

}  // namespace headrace::cuda

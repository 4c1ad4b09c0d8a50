// What the layer norm and the group norm share: their tensors, and a kernel for the cases that have no faster one.
#pragma once

#include "backends/cuda/elements.cuh"
#include "backends/cuda/launch.cuh"
#include "ops/norms.h"

namespace headrace::cuda {

static_assert(size_t{GroupNorm::kWeight} == LayerNorm::kWeight && size_t{GroupNorm::kBias} == LayerNorm::kBias);

template <class T>
struct NormTensors {
  const T *x, *weight, *bias;  // The last two may be null.
  T* result;

  explicit NormTensors(const Launch& launch)
      : x(static_cast<const T*>(launch.operands[GroupNorm::kX])),
        weight(static_cast<const T*>(launch.operands[GroupNorm::kWeight])),
        bias(static_cast<const T*>(launch.operands[GroupNorm::kBias])),
        result(static_cast<T*>(launch.result)) {}
};

// The weight and bias of a vector of channels, still packed, so that they can be loaded early at little cost.
template <class T, int kLanes = kVectorLanes<T>>
struct Affine {
  Vector<T, kLanes> weight, bias;

  __device__ __forceinline__ static Affine load(const NormTensors<T>& tensors, int64_t channel) {
    float ones[kLanes];
    for (float& one : ones) one = 1;
    Affine affine{Vector<T, kLanes>::pack(ones), {}};
    if (tensors.weight != nullptr) affine.weight = Vector<T, kLanes>::load(tensors.weight + channel);
    if (tensors.bias != nullptr) affine.bias = Vector<T, kLanes>::load(tensors.bias + channel);
    return affine;
  }

  // A model's weights are not in the cache when their turn comes. This reads no value, so it may come before
  // wait_for_previous_kernel().
  __device__ __forceinline__ static void prefetch(const NormTensors<T>& tensors, int64_t channel) {
    if (tensors.weight != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(tensors.weight + channel));
    if (tensors.bias != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(tensors.bias + channel));
  }
};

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

  // What the centred values are multiplied by.
  __device__ __forceinline__ float scale(float variance) const {
    if (!unit_length) return rsqrtf(variance + epsilon);
    return 1 / max_or_nan(sqrtf(variance * static_cast<float>(group_channels)), epsilon);
  }
};

std::unique_ptr<Kernel> prepare_general_norm(std::string_view name, DType dtype, const NormProblem& problem);

}  // namespace headrace::cuda

// The whole epilogue of a Product, for kernels that hold only a few sums in each thread.
#pragma once

#include "backends/cuda/elements.cuh"
#include "backends/cuda/products/product.h"

namespace headrace::cuda {

template <class T, int kLanes>
__device__ __forceinline__ void add_if_given(float (&sums)[kLanes], const void* base, int64_t offset) {
  if (!base) return;
  float addend[kLanes];
  load_floats(static_cast<const T*>(base) + offset, addend);
#pragma unroll
  for (int i = 0; i < kLanes; ++i) sums[i] += addend[i];
}

// Writes kLanes results from `column` on. `sum(column, to)` adds the bare sums of values or of gates to `to`.
template <class T, int kLanes, class Sum>
__device__ __forceinline__ void finish_columns(const Product& product, const Part& part, const Pixel& pixel,
                                               int64_t column, Sum sum) {
  float residual[kLanes] = {};
  add_if_given<T>(residual, product.residual, part.residual_offset + product.residual_strides.offset(pixel) + column);
  const auto biased_sum = [&](int64_t at, float(&to)[kLanes]) {
    add_if_given<T>(to, part.bias, at);
    add_if_given<T>(to, product.shift, pixel.image * product.shift_stride + at);
    sum(at, to);
  };
  float values[kLanes] = {};
  biased_sum(product.gated ? part.columns / 2 + column : column, values);
  activate(product.activation, values);
  if (product.gated) {
    float factors[kLanes] = {};
    biased_sum(column, factors);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] *= factors[i];
  }
  if (product.scale) {
    float scales[kLanes];
    load_floats(static_cast<const T*>(product.scale) + column, scales);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] *= scales[i];
  }
#pragma unroll
  for (int i = 0; i < kLanes; ++i) values[i] += residual[i];
  store_floats(static_cast<T*>(product.result) + part.result_offset + product.result_strides.offset(pixel) + column,
               values);
}

}  // namespace headrace::cuda

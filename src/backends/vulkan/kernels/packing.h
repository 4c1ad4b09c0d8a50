// Puts the operands of products in the form that their kernels read: rows of whole, aligned vectors.
//
// All matrix units take float16. A type that they lack is scaled by a power of two into its range, which keeps every
// bit of a bfloat16 that is within 2^-29 of the tensor's largest element.
#pragma once

#include "backends/conv1d_phases.h"
#include "backends/vulkan/kernels/recipe.h"

namespace headrace::vulkan {

// How one product multiplies.
struct Arithmetic {
  bool uses_matrices = false;
  DType dtype = DType::kFloat32;  // Of its operands.
  int64_t vector = 4;             // The elements in each load.

  static Arithmetic choose(DType dtype, bool allow_tf32, const Traits& traits);
  // For attention, whose weights keep more bits in float16.
  static Arithmetic choose_without_bfloat16(DType dtype, bool allow_tf32, const Traits& traits);
  static Arithmetic in_vectors(DType dtype) { return {false, dtype, 4}; }
  static Arithmetic in_elements(DType dtype) { return {false, dtype, 1}; }
};

struct Operand {
  Address address;
  Layout layout;
  Address scale;  // Of a float that the elements are to be multiplied by, or null.

  static Operand of(const KernelSpec& spec, size_t position) {
    return {Address::operand(position), *spec.operands[position]};
  }
  // With new axes of size 1 before `axis`, up to a rank of 4.
  Operand in_four_axes(size_t axis = 0) const;
  Operand permuted(const Axes& order) const;
};

// Conv1d's steps before the convolution.
struct Prologue {
  std::array<Address, 3> factors_frequency_amplitude;
  std::array<int64_t, 2> factor_strides{};
  float negative_slope = 1;
};

// `x` has four axes. It is left where it lies if it can be; otherwise its last axis is filled up with zeros.
Operand pack_rows(const Operand& x, const Arithmetic& arithmetic, Recipe& recipe, const Prologue* prologue = nullptr);

// [out, in, taps_y, taps_x] -> [planes_y, planes_x, out, taps * channels], where `channels` are `in` filled up to whole
// vectors. It folds an upsampling into 2 x 2 planes, or has a plane for each of `phases`.
Operand pack_weight(const Operand& weight, const Arithmetic& arithmetic, Recipe& recipe, bool folds,
                    const Conv1dPhases* phases = nullptr, int64_t phase_dilation = 1);

}  // namespace headrace::vulkan

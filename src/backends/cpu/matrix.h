// Views of memory whose dtype is known only at run time.
#pragma once

#include <cstddef>
#include <type_traits>

#include "backends/cpu/threads.h"
#include "core/dtype.h"

namespace headrace::cpu {

// A pointer that steps in elements. A null one, which stands for an operand left out, stays null.
template <typename Void>
struct ElementPointer {
  Void* address = nullptr;
  DType dtype = DType::kFloat32;

  template <typename T>
  auto* as() const {
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(address);
  }
  explicit operator bool() const { return address != nullptr; }
  ElementPointer operator+(int64_t elements) const {
    return {address ? as<std::byte>() + elements * size_bytes(dtype) : nullptr, dtype};
  }
};
using Source = ElementPointer<const void>;
using Target = ElementPointer<void>;

// Strides are in elements.
struct Matrix {
  Source data;
  int64_t rows = 1, columns = 1, row_stride = 0, column_stride = 1;

  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  Matrix row_block(Range range) const {
    return {data + range.begin * row_stride, range.size, columns, row_stride, column_stride};
  }
  Matrix column_block(Range range) const { return transposed().row_block(range).transposed(); }
};

// Buffers of floats have rows padded to a multiple of this, the widest vector, so that kernels need no partial access.
constexpr int64_t kPadFloats = 16;
constexpr int64_t padded(int64_t floats) { return round_up(floats, kPadFloats); }

// The columns of a product that one task computes: four of the widest vectors.
constexpr int64_t kPanelColumns = 64;

}  // namespace headrace::cpu

// How a tensor's elements lie in memory, relative to its first one.
#pragma once

#include <optional>
#include <span>

#include "core/shape.h"

namespace headrace {

// In elements, never negative. The stride of an axis of size 1 means nothing.
using Strides = std::vector<int64_t>;

// The widest access that a kernel may need aligned.
constexpr int64_t kVectorBytes = 16;

struct Layout {
  DType dtype = DType::kFloat32;
  Shape shape;
  Strides strides;
  // A power of two, at most kVectorBytes, that divides the first element's address.
  int64_t alignment_bytes = kVectorBytes;

  static Layout row_major(const TensorType& type);

  TensorType type() const { return {dtype, shape}; }
  size_t rank() const { return shape.size(); }
  int64_t elements() const { return element_count(shape); }
  // From the first element to just past the last.
  int64_t span_bytes() const;
  bool is_row_major() const;
  // Fills its span with no gap or repeat, in any order of axes.
  bool is_dense() const;
  // The last axis is contiguous and no axis is broadcast.
  bool has_rows() const;
  // has_rows(), and every row starts on a multiple of kVectorBytes and is a whole number of them long.
  bool has_vector_rows() const;
  // At the same address, the two would put each element in the same bytes.
  bool coincides_with(const Layout& other) const;
  bool operator==(const Layout&) const = default;
};

Strides row_major_strides(const Shape& shape);
Strides dense_strides(const Shape& shape, const Axes& order);
// The axes from the widest stride to the narrowest. Broadcast axes and those of size 1 keep their place.
Axes memory_order(const Shape& shape, const Strides& strides);
// The strides that show the same memory as `new_shape`, if any do.
std::optional<Strides> reshape_strides(const Shape& shape, const Strides& strides, const Shape& new_shape);
// The largest power of two, at most kVectorBytes, that divides `address`.
int64_t alignment_of(uint64_t address);

// For kernels that visit every element of several same-shaped tensors in any order: sorts the axes by the first
// layout's strides, drops those of size 1 and merges neighbours wherever all layouts allow. The rank stays at least 1.
std::vector<Layout> coalesce(std::span<const Layout> layouts);

}  // namespace headrace

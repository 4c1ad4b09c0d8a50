#include "core/layout.h"

#include <algorithm>

namespace headrace {
namespace {

bool same_where_it_matters(const Shape& shape, const Strides& a, const Strides& b) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1 && a[axis] != b[axis]) return false;
  }
  return true;
}

}  // namespace

Layout Layout::row_major(const TensorType& type) { return {type.dtype, type.shape, row_major_strides(type.shape)}; }

int64_t Layout::span_bytes() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return (last + 1) * size_bytes(dtype);
}

bool Layout::is_row_major() const {
  int64_t stride = 1;
  for (size_t axis = rank(); axis-- > 0; stride *= shape[axis]) {
    if (shape[axis] > 1 && strides[axis] != stride) return false;
  }
  return true;
}

// From the narrowest stride up, each axis must step over exactly those before it.
bool Layout::is_dense() const {
  for (int64_t covered = 1, total = elements(); covered < total;) {
    size_t axis = 0;
    while (axis < rank() && (shape[axis] == 1 || strides[axis] != covered)) ++axis;
    if (axis == rank()) return false;
    covered *= shape[axis];
  }
  return true;
}

bool Layout::has_rows() const {
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] == 0) return false;
  }
  return shape.empty() || shape.back() == 1 || strides.back() == 1;
}

bool Layout::has_vector_rows() const {
  const int64_t lanes = kVectorBytes / size_bytes(dtype);
  if (shape.empty() || !has_rows() || alignment_bytes < kVectorBytes || shape.back() % lanes != 0) return false;
  for (size_t axis = 0; axis + 1 < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] % lanes != 0) return false;
  }
  return true;
}

bool Layout::coincides_with(const Layout& other) const {
  return size_bytes(dtype) == size_bytes(other.dtype) && shape == other.shape &&
         same_where_it_matters(shape, strides, other.strides);
}

Strides row_major_strides(const Shape& shape) {
  Strides strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

Strides dense_strides(const Shape& shape, const Axes& order) {
  Strides strides(shape.size());
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    strides[order[i]] = stride;
    stride *= shape[order[i]];
  }
  return strides;
}

Axes memory_order(const Shape& shape, const Strides& strides) {
  Axes order = identity_axes(shape.size());
  const auto moves = [&](size_t axis) { return shape[axis] > 1 && strides[axis] != 0; };
  for (size_t axis = 0; axis < order.size(); ++axis) {
    // An insertion sort, among the places of the axes that move.
    for (size_t place = axis, before = axis; moves(axis) && before-- > 0;) {
      if (!moves(before)) continue;
      if (strides[order[before]] >= strides[order[place]]) break;
      std::swap(order[before], order[place]);
      place = before;
    }
  }
  return order;
}

std::optional<Strides> reshape_strides(const Shape& shape, const Strides& strides, const Shape& new_shape) {
  // From the innermost axis out, `left` elements of the old tensor, `stride` apart, wait to be handed to new axes.
  Strides result(new_shape.size());
  size_t old_axis = shape.size();
  int64_t left = 1;
  int64_t stride = 1;
  for (size_t axis = new_shape.size(); axis-- > 0;) {
    while (left % new_shape[axis] != 0) {
      if (old_axis-- == 0) return std::nullopt;
      if (shape[old_axis] == 1) continue;
      if (left == 1) stride = strides[old_axis];
      if (strides[old_axis] != stride * left) return std::nullopt;
      left *= shape[old_axis];
    }
    result[axis] = stride;
    stride *= new_shape[axis];
    left /= new_shape[axis];
  }
  return result;
}

int64_t alignment_of(uint64_t address) {
  address |= kVectorBytes;
  return static_cast<int64_t>(address & (~address + 1));
}

std::vector<Layout> coalesce(std::span<const Layout> layouts) {
  const Shape& shape = layouts.front().shape;
  std::vector<Layout> result;
  for (const Layout& layout : layouts) result.push_back({layout.dtype, {}, {}, layout.alignment_bytes});
  for (const int64_t axis : memory_order(shape, layouts.front().strides)) {
    if (shape[axis] == 1) continue;
    bool merges = !result.front().shape.empty();
    for (size_t i = 0; merges && i < layouts.size(); ++i) {
      merges = result[i].strides.back() == layouts[i].strides[axis] * shape[axis];
    }
    for (size_t i = 0; i < layouts.size(); ++i) {
      if (!merges) {
        result[i].shape.push_back(1);
        result[i].strides.push_back(0);
      }
      result[i].shape.back() *= shape[axis];
      result[i].strides.back() = layouts[i].strides[axis];
    }
  }
  for (Layout& layout : result) {
    if (layout.shape.empty()) layout.shape = layout.strides = {1};
  }
  return result;
}

}  // namespace headrace

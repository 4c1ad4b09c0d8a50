// Shapes, and the type of a value: its shape and dtype, with no word on where it lies.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/dtype.h"

namespace headrace {

// Every size is at least 1: empty tensors never reach the engine.
using Shape = std::vector<int64_t>;
// A permutation of axes. Where it describes memory, the outermost axis comes first.
using Axes = std::vector<int64_t>;

constexpr size_t kMaxRank = 8;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

int64_t element_count(const Shape& shape);
Axes identity_axes(size_t rank);
Axes inverse_axes(const Axes& order);
// result[i] = values[order[i]]
std::vector<int64_t> permuted(const std::vector<int64_t>& values, const Axes& order);
// NumPy's rule. Throws ShapeError if the two do not fit.
Shape broadcast_shapes(const Shape& a, const Shape& b);
std::string to_string(const Shape& shape);

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;

  size_t rank() const { return shape.size(); }
  int64_t elements() const { return element_count(shape); }
  int64_t bytes() const { return elements() * size_bytes(dtype); }
  bool operator==(const TensorType&) const = default;
};

std::string to_string(const TensorType& type);

}  // namespace headrace

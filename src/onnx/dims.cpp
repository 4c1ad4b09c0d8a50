#include "onnx/dims.h"

#include <fmt/core.h>

#include "core/error.h"

namespace headrace::onnx {

void Dims::overflow() { throw ShapeError(fmt::format("A tensor may have at most {} axes.", kMaxRank)); }

int64_t Dims::elements() const {
  int64_t count = 1;
  for (const int64_t size : *this) {
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > kMostElements) {
      throw ShapeError(fmt::format("The shape {} has a negative size or over 2^40 elements.", to_string(*this)));
    }
  }
  return contains(0) ? 0 : count;
}

std::string to_string(const Dims& dims) { return headrace::to_string(dims.vector()); }

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  uint64_t stride = 1;  // Wraps for a shape that elements() will refuse.
  for (int64_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= shape[axis];
  }
  return strides;
}

Dims broadcast_dims(const Dims& a, const Dims& b) {
  const Dims& shorter = a.size() < b.size() ? a : b;
  Dims result = a.size() < b.size() ? b : a;
  const int64_t skipped = result.size() - shorter.size();
  for (int64_t axis = 0; axis < shorter.size(); ++axis) {
    int64_t& size = result[skipped + axis];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) {
      throw ShapeError(fmt::format("The shapes {} and {} do not broadcast.", to_string(a), to_string(b)));
    }
  }
  return result;
}

}  // namespace headrace::onnx

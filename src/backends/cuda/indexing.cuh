// From a thread's number to its place in strided tensors, in 64 bits throughout.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/cuda/launch.cuh"

namespace headrace::cuda {

// The block of kernels that give each thread one item.
constexpr int kItemThreads = 256;

inline dim3 blocks_for(int64_t items, int64_t items_in_block = kItemThreads) {
  return static_cast<unsigned>(ceil_div(items, items_in_block));
}

__device__ __forceinline__ int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Division by multiplication (Granlund and Montgomery), exact for every dividend from 0 to 2^63 - 1.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int64_t value) : value_(value), shift_(std::bit_width(static_cast<uint64_t>(value - 1))) {
    const unsigned __int128 excess = (uint64_t{1} << shift_) - value;
    multiplier_ = static_cast<uint64_t>((excess << 64) / value) + 1;
  }

  __host__ __device__ int64_t value() const { return value_; }

  // Leaves the quotient in `number` and returns the remainder.
  __device__ __forceinline__ int64_t divide(int64_t& number) const {
    const int64_t dividend = number;
    number = static_cast<int64_t>((__umul64hi(dividend, multiplier_) + dividend) >> shift_);
    return dividend - number * value_;
  }

 private:
  int64_t value_ = 1;
  int shift_ = 0;
  uint64_t multiplier_ = 1;
};

// A value for each axis, innermost first: coordinates or strides.
struct AxisValues {
  int64_t values[kMaxRank];

  static AxisValues from(const Strides& strides) {
    AxisValues result{};
    std::reverse_copy(strides.begin(), strides.end(), result.values);
    return result;
  }
};

// The items of a shape of at least one axis, in row-major order.
class IndexSpace {
 public:
  IndexSpace() = default;
  explicit IndexSpace(const Shape& shape) : rank_(static_cast<int>(shape.size())), count_(element_count(shape)) {
    for (int axis = 0; axis + 1 < rank_; ++axis) sizes_[axis] = Divisor(shape[rank_ - 1 - axis]);
  }

  __host__ __device__ int64_t count() const { return count_; }

  __device__ __forceinline__ AxisValues coordinates(int64_t item) const {
    AxisValues result{};
#pragma unroll
    for (int axis = 0; axis < kMaxRank; ++axis) {
      result.values[axis] = item;
      if (axis + 1 >= rank_) break;
      result.values[axis] = sizes_[axis].divide(item);
    }
    return result;
  }

  __device__ __forceinline__ int64_t offset(const AxisValues& coordinates, const AxisValues& strides) const {
    int64_t total = 0;
#pragma unroll
    for (int axis = 0; axis < kMaxRank; ++axis) {
      if (axis >= rank_) break;
      total += coordinates.values[axis] * strides.values[axis];
    }
    return total;
  }

 private:
  int rank_ = 1;
  int64_t count_ = 1;
  Divisor sizes_[kMaxRank];
};

// The widest access, at most kVectorBytes, that tiles every row of a layout; one element if rows are not contiguous.
inline int64_t word_bytes(const Layout& layout) {
  const int64_t element_bytes = size_bytes(layout.dtype);
  if (layout.strides.back() != 1) return element_bytes;
  uint64_t multiples = layout.alignment_bytes | layout.shape.back() * element_bytes;
  for (size_t axis = 0; axis + 1 < layout.rank(); ++axis) {
    if (layout.shape[axis] > 1) multiples |= layout.strides[axis] * element_bytes;
  }
  return std::max(alignment_of(multiples), element_bytes);
}

// The same memory, with the sizes and strides counted in words of `bytes`.
inline Layout in_words(Layout layout, int64_t bytes) {
  const int64_t lanes = bytes / size_bytes(layout.dtype);
  layout.shape.back() /= lanes;
  for (size_t axis = 0; axis + 1 < layout.rank(); ++axis) layout.strides[axis] /= lanes;
  return layout;
}

// Returns visitor(Word{}), for a plain type of that size.
template <class Visitor>
decltype(auto) dispatch_word(int64_t bytes, Visitor&& visitor) {
  switch (bytes) {
    case 1: return visitor(uint8_t{});
    case 2: return visitor(uint16_t{});
    case 4: return visitor(uint32_t{});
    case 8: return visitor(uint2{});
    default: return visitor(uint4{});
  }
}

}  // namespace headrace::cuda

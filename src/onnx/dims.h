// A short list of integers that never allocates: a shape, strides, axes or pads. A model spends thousands of nodes on
// such lists in every run.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "core/shape.h"

namespace headrace::onnx {

class Dims {
 public:
  static constexpr int64_t kCapacity = 2 * kMaxRank;

  Dims() = default;
  Dims(std::initializer_list<int64_t> items) { append({items.begin(), items.size()}); }
  explicit Dims(std::span<const int64_t> items) { append(items); }
  static Dims filled(int64_t count, int64_t item) {
    Dims dims;
    while (dims.size_ < count) dims.push_back(item);
    return dims;
  }
  // 0, 1, ..., count - 1
  static Dims counting(int64_t count) {
    Dims dims;
    while (dims.size_ < count) dims.push_back(dims.size_);
    return dims;
  }

  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t* begin() { return items_.data(); }
  int64_t* end() { return begin() + size_; }
  const int64_t* begin() const { return items_.data(); }
  const int64_t* end() const { return begin() + size_; }
  int64_t& operator[](int64_t index) { return items_[index]; }
  int64_t operator[](int64_t index) const { return items_[index]; }
  int64_t& back() { return items_[size_ - 1]; }
  int64_t back() const { return items_[size_ - 1]; }
  bool contains(int64_t item) const { return std::find(begin(), end(), item) != end(); }
  bool operator==(const Dims& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

  // These throw ShapeError past kCapacity.
  void push_back(int64_t item) {
    if (size_ == kCapacity) overflow();
    items_[size_++] = item;
  }
  void append(std::span<const int64_t> items) {
    for (const int64_t item : items) push_back(item);
  }
  void insert(int64_t index, int64_t item) {
    push_back(item);
    std::rotate(begin() + index, end() - 1, end());
  }

  Dims part(int64_t first, int64_t last) const { return Dims(std::span(begin() + first, begin() + last)); }
  Dims from(int64_t first) const { return part(first, size_); }
  Dims with(int64_t index, int64_t item) const {
    Dims dims = *this;
    dims[index] = item;
    return dims;
  }
  Dims without(int64_t index) const { return part(0, index) + from(index + 1); }
  Dims operator+(const Dims& other) const {
    Dims dims = *this;
    dims.append(other);
    return dims;
  }
  Dims permuted(const Dims& order) const {
    Dims dims;
    for (const int64_t axis : order) dims.push_back(items_[axis]);
    return dims;
  }
  // Throws ShapeError on a negative size, or if the sizes other than 0 multiply to more than kMostElements.
  int64_t elements() const;
  Shape vector() const { return {begin(), end()}; }

 private:
  [[noreturn]] static void overflow();

  int64_t size_ = 0;
  std::array<int64_t, kCapacity> items_{};
};

// Far from overflow, even in bytes and after a few more factors.
constexpr int64_t kMostElements = int64_t{1} << 40;

std::string to_string(const Dims& dims);
Dims contiguous_strides(const Dims& shape);
// NumPy's rule. Throws ShapeError if the two do not fit.
Dims broadcast_dims(const Dims& a, const Dims& b);

}  // namespace headrace::onnx

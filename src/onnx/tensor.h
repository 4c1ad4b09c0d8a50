// A value of a running model: a view of memory, or a node of the graph that has not run yet.
#pragma once

#include <memory>

#include "core/dtype.h"
#include "onnx/dims.h"

namespace headrace::onnx {

// Bytes that never change once written. They are on the host, on the device or on both.
class Storage {
 public:
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  // Gives it `bytes` on the host, not yet written. Throws OutOfMemoryError if the machine lacks them.
  void allocate_on_host();

  int64_t bytes = 0;
  std::byte* host = nullptr;
  std::shared_ptr<std::byte> device;
  // The device has been waited for since it wrote these bytes, so reading them stalls nothing.
  bool settled = false;

 private:
  struct Free {
    void operator()(std::byte* memory) const;
  };
  std::unique_ptr<std::byte, Free> heap_;
  alignas(16) std::array<std::byte, 64> inline_;
};

struct PaddedWeight;

struct TensorState {
  DType dtype = DType::kFloat32;
  Dims shape;
  int64_t elements = 0;
  // Depends on the values of an input or on a seed, and not only on sizes. Such a number is kept out of plans.
  bool from_data = false;

  std::shared_ptr<Storage> storage;  // Null while it is only a node.
  Dims strides;                      // In elements, never negative.
  int64_t offset = 0;

  bool is_weight = false;  // It lasts from run to run.
  std::shared_ptr<PaddedWeight> padded;

  // Its node in the graph of that stretch.
  int32_t value = -1;
  uint64_t stretch = 0;
};

// A handle. When the graph runs, each node that a Tensor still refers to turns into memory in place.
class Tensor {
 public:
  Tensor() = default;  // An optional input that is left out.
  // With no memory or node yet. Throws ShapeError if the shape is beyond the limits.
  Tensor(DType dtype, const Dims& shape, bool from_data);
  // Row-major on the host, not yet written.
  static Tensor allocate(DType dtype, const Dims& shape, bool from_data = false);
  static Tensor of(const Dims& integers);
  // One number, shown in any shape.
  static Tensor filled(DType dtype, const Dims& shape, double number);

  explicit operator bool() const { return state_ != nullptr; }
  TensorState* operator->() const { return state_.get(); }
  std::weak_ptr<TensorState> watch() const { return state_; }

  DType dtype() const { return state_->dtype; }
  const Dims& shape() const { return state_->shape; }
  int64_t size(int64_t axis) const { return state_->shape[axis]; }
  int64_t rank() const { return state_->shape.size(); }
  int64_t elements() const { return state_->elements; }
  bool in_memory() const { return state_->storage != nullptr; }
  bool on_host() const { return in_memory() && state_->storage->host != nullptr; }

  // The rest need it in memory.
  bool is_contiguous() const;
  // Every element is the same one.
  bool is_uniform() const;
  // `offset` counts from this tensor's first element.
  Tensor view(const Dims& shape, const Dims& strides, int64_t offset = 0) const;
  Tensor broadcast(const Dims& shape) const;
  Tensor permuted(const Dims& order) const { return view(shape().permuted(order), state_->strides.permuted(order)); }
  Tensor slice(int64_t axis, int64_t start, int64_t length, int64_t step = 1) const;
  // Null if no strides show the memory in that shape.
  Tensor reshaped(const Dims& shape) const;

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(state_->storage->host + state_->offset * size_bytes(dtype()));
  }

 private:
  std::shared_ptr<TensorState> state_;
};

// A weight between two wide margins of zeros, of which each run takes as much as it needs.
struct PaddedWeight {
  Tensor tensor;
  int64_t axis = 0, margin = 0;
};

// "float32[2, 3]"
std::string to_string(const Tensor& tensor);

}  // namespace headrace::onnx

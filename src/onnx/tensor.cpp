#include "onnx/tensor.h"

#include <fmt/core.h>

#include <cstdlib>

#include "core/error.h"
#include "core/layout.h"
#include "onnx/host.h"
#include "onnx/recycler.h"
#include "os/available_memory.h"

namespace headrace::onnx {

void Storage::Free::operator()(std::byte* memory) const { std::free(memory); }

void Storage::allocate_on_host() {
  constexpr int64_t kCacheLineBytes = 64;
  // Linux grants more than it has and kills the process on first use. Asking takes too long for small blocks.
  constexpr int64_t kLeastCheckedBytes = int64_t{64} << 20;
  if (bytes <= std::ssize(inline_)) {
    host = inline_.data();
    return;
  }
  if (bytes < kLeastCheckedBytes || bytes <= os::available_memory_bytes()) {
    heap_.reset(static_cast<std::byte*>(std::malloc(bytes + kCacheLineBytes)));
  }
  if (!heap_) {
    throw OutOfMemoryError(fmt::format("A tensor needs {} MiB, but the machine can give {} MiB. Use a smaller input.",
                                       ceil_div(bytes, 1 << 20), os::available_memory_bytes() >> 20));
  }
  host = heap_.get() + -reinterpret_cast<uintptr_t>(heap_.get()) % kCacheLineBytes;
}

Tensor::Tensor(DType dtype, const Dims& shape, bool from_data)
    : state_(std::allocate_shared<TensorState>(Recycler<TensorState>())) {
  if (shape.size() > static_cast<int64_t>(kMaxRank)) {
    throw ShapeError(fmt::format("The shape {} has over {} axes.", to_string(shape), kMaxRank));
  }
  state_->dtype = dtype;
  state_->shape = shape;
  state_->elements = shape.elements();
  state_->from_data = from_data;
}

Tensor Tensor::allocate(DType dtype, const Dims& shape, bool from_data) {
  Tensor tensor(dtype, shape, from_data);
  tensor->strides = contiguous_strides(shape);
  tensor->storage = std::allocate_shared<Storage>(Recycler<Storage>());
  tensor->storage->bytes = tensor.elements() * size_bytes(dtype);
  tensor->storage->allocate_on_host();
  return tensor;
}

Tensor Tensor::of(const Dims& integers) {
  Tensor tensor = allocate(DType::kInt64, {integers.size()});
  std::copy(integers.begin(), integers.end(), tensor.data<int64_t>());
  return tensor;
}

Tensor Tensor::filled(DType dtype, const Dims& shape, double number) {
  const Tensor wide = allocate(DType::kFloat64, {});
  *wide.data<double>() = number;
  return host::cast(wide, dtype).broadcast(shape);
}

bool Tensor::is_contiguous() const {
  int64_t stride = 1;
  for (int64_t axis = rank(); axis-- > 0; stride *= size(axis)) {
    if (size(axis) > 1 && state_->strides[axis] != stride) return elements() == 0;
  }
  return true;
}

bool Tensor::is_uniform() const {
  for (int64_t axis = 0; axis < rank(); ++axis) {
    if (size(axis) > 1 && state_->strides[axis] != 0) return false;
  }
  return elements() > 0;
}

Tensor Tensor::view(const Dims& shape, const Dims& strides, int64_t offset) const {
  Tensor tensor(dtype(), shape, state_->from_data);
  tensor->storage = state_->storage;
  tensor->strides = strides;
  tensor->offset = state_->offset + offset;
  return tensor;
}

Tensor Tensor::broadcast(const Dims& shape) const {
  if (shape == this->shape()) return *this;
  Dims strides = Dims::filled(shape.size() - rank(), 0);
  for (int64_t axis = 0; axis < rank(); ++axis) strides.push_back(size(axis) == 1 ? 0 : state_->strides[axis]);
  return view(shape, strides);
}

Tensor Tensor::slice(int64_t axis, int64_t start, int64_t length, int64_t step) const {
  const Dims& strides = state_->strides;
  return view(shape().with(axis, length), strides.with(axis, strides[axis] * step), start * strides[axis]);
}

Tensor Tensor::reshaped(const Dims& shape) const {
  if (is_contiguous()) return view(shape, contiguous_strides(shape));
  if (is_uniform()) return view(shape, Dims::filled(shape.size(), 0));
  const std::optional<Strides> strides =
      reshape_strides(this->shape().vector(), state_->strides.vector(), shape.vector());
  return strides ? view(shape, Dims(*strides)) : Tensor();
}

std::string to_string(const Tensor& tensor) {
  return tensor ? fmt::format("{}{}", name_of(tensor.dtype()), to_string(tensor.shape())) : "nothing";
}

}  // namespace headrace::onnx

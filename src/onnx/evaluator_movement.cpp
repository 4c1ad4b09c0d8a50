// The Evaluator's steps that move elements.
#include <fmt/core.h>

#include <cstring>

#include "graph/build.h"
#include "graph/layers.h"
#include "onnx/evaluator.h"

namespace headrace::onnx {
namespace {

Tensor gather_on_host(const Tensor& x, const Tensor& indices, int64_t axis, const Dims& shape) {
  const Tensor table = host::contiguous(x);
  Tensor y = Tensor::allocate(x.dtype(), shape, x->from_data || indices->from_data);
  const int64_t entry_bytes = x.shape().from(axis + 1).elements() * size_bytes(x.dtype());
  std::byte* to = y.data();
  for (int64_t outer = 0, count = x.shape().part(0, axis).elements(); outer < count; ++outer) {
    const std::byte* from = table.data() + outer * x.size(axis) * entry_bytes;
    for (const int64_t index : std::span(indices.data<int64_t>(), indices.elements())) {
      std::memcpy(to, from + index * entry_bytes, entry_bytes);
      to += entry_bytes;
    }
  }
  return y;
}

Tensor pad_on_host(const Tensor& x, const Dims& before, const Dims& shape, const Tensor& filler) {
  Tensor y = Tensor::allocate(x.dtype(), shape, x->from_data || filler->from_data);
  host::copy(filler.reshaped({}).broadcast(shape), y);
  int64_t offset = 0;
  for (int64_t axis = 0; axis < x.rank(); ++axis) offset += before[axis] * y->strides[axis];
  host::copy(x, y.view(x.shape(), y->strides, offset));
  return y;
}

// Relative positions are a small weight, padded on one axis to each sentence's length. This saves making and uploading
// that in every run. Null for any other padding.
Tensor padded_weight(const Tensor& x, const Dims& before, const Dims& shape) {
  constexpr int64_t kMarginStep = 256;
  constexpr int64_t kMostKeptElements = int64_t{1} << 20;
  const int64_t axis = std::mismatch(shape.begin(), shape.end(), x.shape().begin()).first - shape.begin();
  if (shape.with(axis, x.size(axis)) != x.shape() || shape.elements() > kMostKeptElements) return {};
  const int64_t needed = std::max(before[axis], shape[axis] - x.size(axis) - before[axis]);
  if (!x->padded || x->padded->axis != axis || x->padded->margin < needed) {
    const int64_t margin = round_up(needed, kMarginStep);
    const Dims wide = shape.with(axis, x.size(axis) + 2 * margin);
    if (wide.elements() > kMostKeptElements) return {};
    const Tensor kept = pad_on_host(x, before.with(axis, margin), wide, Tensor::filled(x.dtype(), {}, 0));
    x->padded = std::make_shared<PaddedWeight>(PaddedWeight{kept, axis, margin});
  }
  return x->padded->tensor.slice(axis, x->padded->margin - before[axis], shape[axis]);
}

}  // namespace

int64_t checked_index(int64_t index, int64_t size) {
  if (index < -size || index >= size) {
    throw IndexError(fmt::format("Index {} is out of range for a table of {} entries. Use indices from 0 to {}.", index,
                                 size, size - 1));
  }
  return index < 0 ? index + size : index;
}

Tensor counting(int64_t count, int64_t first, int64_t step) {
  Tensor result = Tensor::allocate(DType::kInt64, {count});
  auto* numbers = result.data<uint64_t>();
  for (int64_t i = 0; i < count; ++i) numbers[i] = first + static_cast<uint64_t>(i) * step;
  return result;
}

const Tensor& Evaluator::fetch(const Tensor& x) {
  if (!x.on_host()) read({&x, 1});
  return x;
}

std::optional<double> Evaluator::uniform_number(const Tensor& x) {
  return x && x.on_host() && x.is_uniform() ? std::optional(host::number(x)) : std::nullopt;
}

bool Evaluator::on_host(int64_t elements, std::span<const Tensor> operands, bool device_can) {
  int64_t limit = std::max(host_elements, ModelOptions::kHostElements);
  bool must_read = false;
  for (const Tensor& operand : operands) {
    if (operand->from_data) limit = host_elements;
    if (operand.on_host()) continue;
    must_read = true;
    const bool is_cheap = operand.in_memory() && operand->storage->settled &&
                          operand->storage->bytes <= host_elements * size_bytes(operand.dtype());
    if (!is_cheap && device_can) return false;
  }
  if (elements > limit && device_can) return false;
  if (must_read) read(operands);
  return true;
}

Tensor Evaluator::reshape(const Tensor& x, const Dims& shape) {
  if (shape == x.shape()) return x;
  if (shape.elements() != x.elements()) {
    throw ShapeError(fmt::format("{} cannot be reshaped to {}.", to_string(x), to_string(shape)));
  }
  if (x.in_memory()) {
    if (Tensor view = x.reshaped(shape)) return view;
    if (on_host(x.elements(), {&x, 1})) return host::contiguous(x).reshaped(shape);
  }
  return wrap(build::reshape(graph(), value(x), shape.vector()));
}

Tensor Evaluator::permute(const Tensor& x, const Dims& order) {
  const Dims identity = Dims::counting(x.rank());
  if (order == identity) return x;
  if (!std::is_permutation(order.begin(), order.end(), identity.begin(), identity.end())) {
    throw ShapeError(fmt::format("{} is not an order of {} axes.", to_string(order), x.rank()));
  }
  return x.in_memory() ? x.permuted(order) : wrap(build::permute(graph(), value(x), order.vector()));
}

Tensor Evaluator::move_axis(const Tensor& x, int64_t from, int64_t to) {
  Dims order = Dims::counting(x.rank()).without(from);
  order.insert(to, from);
  return permute(x, order);
}

Tensor Evaluator::slice(const Tensor& x, int64_t axis, int64_t start, int64_t length, int64_t step) {
  if (length == 0) return Tensor::allocate(x.dtype(), x.shape().with(axis, 0));
  if (length == 1) step = 1;
  const int64_t last = start + (length - 1) * step;
  if (length < 0 || std::min(start, last) < 0 || std::max(start, last) >= x.size(axis)) {
    throw ShapeError(fmt::format("{} has no {} elements from {} on axis {}.", to_string(x), length, start, axis));
  }
  if (length == x.size(axis) && step == 1) return x;
  if (step < 0) return gather(x, counting(length, start, step), axis);
  if (x.in_memory()) return x.slice(axis, start, length, step);
  return wrap(build::slice(graph(), value(x), axis, start, length, step));
}

Tensor Evaluator::broadcast(const Tensor& x, const Dims& shape) {
  if (shape == x.shape()) return x;
  if (broadcast_dims(x.shape(), shape) != shape) {
    throw ShapeError(fmt::format("{} does not broadcast to {}.", to_string(x), to_string(shape)));
  }
  if (shape.elements() == 0) return Tensor::allocate(x.dtype(), shape);
  return x.in_memory() ? x.broadcast(shape) : wrap(build::broadcast(graph(), value(x), shape.vector()));
}

Tensor Evaluator::concat(std::span<const Tensor> parts, int64_t axis) {
  const Dims rest = parts[0].shape().with(axis, 0);
  Dims shape = rest;
  bool from_data = false;
  for (const Tensor& part : parts) {
    if (part.dtype() != parts[0].dtype() || part.rank() != rest.size() || part.shape().with(axis, 0) != rest) {
      throw ShapeError(
          fmt::format("{} and {} cannot be joined on axis {}.", to_string(parts[0]), to_string(part), axis));
    }
    shape[axis] += part.size(axis);
    from_data = from_data || part->from_data;
  }
  for (const Tensor& part : parts) {
    if (part.size(axis) == shape[axis]) return part;
  }
  if (on_host(shape.elements(), parts, shape.elements() > 0)) {
    Tensor y = Tensor::allocate(parts[0].dtype(), shape, from_data);
    int64_t start = 0;
    for (const Tensor& part : parts) {
      host::copy(part, y.slice(axis, start, part.size(axis)));
      start += part.size(axis);
    }
    return y;
  }
  std::vector<Value> values;
  for (const Tensor& part : parts) {
    if (part.elements() > 0) values.push_back(value(part));
  }
  return wrap(build::concat(graph(), values, axis));
}

Tensor Evaluator::pad(const Tensor& x, const Dims& before, const Dims& after, const Tensor& filler) {
  Dims shape = x.shape();
  for (int64_t axis = 0; axis < x.rank(); ++axis) shape[axis] += before[axis] + after[axis];
  if (shape == x.shape()) return x;
  if (Tensor y = x->is_weight && uniform_number(filler) == 0 ? padded_weight(x, before, shape) : Tensor()) return y;
  if (on_host(shape.elements(), std::array{x, filler}, shape.elements() > 0)) {
    return pad_on_host(x, before, shape, filler);
  }
  if (uniform_number(filler) == 0 && x.elements() > 0) {
    return wrap(graph().add(Pad{.before = before.vector(), .after = after.vector()}, {value(x)}));
  }
  Tensor y = x;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const auto margin = [&](int64_t size) { return broadcast(reshape(filler, {}), y.shape().with(axis, size)); };
    y = concat(std::array{margin(before[axis]), y, margin(after[axis])}, axis);
  }
  return y;
}

Tensor Evaluator::gather_known(const Tensor& x, const Tensor& indices, int64_t axis, const Dims& shape) {
  const int64_t count = indices.elements();
  if (count == 1) return reshape(slice(x, axis, checked_index(host::integer(indices), x.size(axis)), 1), shape);
  const Tensor given = host::packed(indices, DType::kInt64);
  const Tensor checked = Tensor::allocate(DType::kInt64, indices.shape(), indices->from_data);
  auto* index = checked.data<int64_t>();
  bool is_evenly_spaced = true;
  for (int64_t i = 0; i < count; ++i) {
    index[i] = checked_index(given.data<int64_t>()[i], x.size(axis));
    is_evenly_spaced = is_evenly_spaced && (i < 2 || index[i] - index[i - 1] == index[1] - index[0]);
  }
  if (shape.elements() == 0) return Tensor::allocate(x.dtype(), shape);
  if (is_evenly_spaced && index[1] > index[0] && !indices->from_data) {
    return reshape(slice(x, axis, index[0], count, index[1] - index[0]), shape);
  }
  if (on_host(shape.elements(), std::array{x, checked})) return gather_on_host(x, checked, axis, shape);
  return wrap(build::gather_axis(graph(), value(x), value(checked), axis));
}

Tensor Evaluator::gather(const Tensor& x, const Tensor& indices, int64_t axis) {
  if (indices.dtype() != DType::kInt64 && indices.dtype() != DType::kInt32) {
    throw ShapeError(fmt::format("Indices must be int64 or int32, not {}.", name_of(indices.dtype())));
  }
  const Dims shape = x.shape().part(0, axis) + indices.shape() + x.shape().from(axis + 1);
  if (on_host(indices.on_host() ? 0 : indices.elements(), {&indices, 1}, x.elements() > 0)) {
    Tensor y = gather_known(x, indices, axis, shape);
    if (!indices->from_data || y->from_data) return y;
    y = y.view(y.shape(), y->strides);
    y->from_data = true;
    return y;
  }
  const Tensor wide = cast(indices, DType::kInt64);
  const Tensor wrapped = apply(Opcode::kAdd, wide, static_cast<double>(x.size(axis)));
  const Tensor zero = Tensor::filled(DType::kInt64, {}, 0);
  const Tensor counts_back =
      apply(Opcode::kAnd, compare(Opcode::kLess, wide, zero), compare(Opcode::kLessEqual, zero, wrapped));
  const Tensor positive = select(counts_back, wrapped, wide);
  note_unchecked_indices();
  return wrap(build::gather_axis(graph(), value(x), value(positive), axis));
}

}  // namespace headrace::onnx

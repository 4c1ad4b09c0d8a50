// The Evaluator's steps that compute.
#include <fmt/core.h>

#include <limits>

#include "graph/build.h"
#include "graph/layers.h"
#include "graph/signal_layers.h"
#include "onnx/evaluator.h"

namespace headrace::onnx {
namespace {

bool device_computes(DType dtype) {
  return is_compute_float(dtype) || dtype == DType::kInt64 || dtype == DType::kInt32 || dtype == DType::kBool;
}

// What a reduction of no elements gives.
Tensor neutral(Reduction reduction, DType dtype, const Dims& shape) {
  if (reduction == Reduction::kSum || reduction == Reduction::kProduct) {
    return Tensor::filled(dtype, shape, reduction == Reduction::kSum ? 0 : 1);
  }
  const bool is_min = reduction == Reduction::kMin;
  if (dtype == DType::kBool) return Tensor::filled(dtype, shape, is_min ? 1 : 0);
  if (!is_float(dtype) || reduction == Reduction::kArgMax) throw ShapeError("An axis that is reduced has no elements.");
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (reduction == Reduction::kMean) return Tensor::filled(dtype, shape, std::numeric_limits<double>::quiet_NaN());
  return Tensor::filled(dtype, shape, is_min ? kInfinity : -kInfinity);
}

Reduce::Kind kernel_kind(Reduction reduction) {
  switch (reduction) {
    case Reduction::kMean: return Reduce::Kind::kMean;
    case Reduction::kMax: return Reduce::Kind::kMax;
    case Reduction::kMin: return Reduce::Kind::kMin;
    case Reduction::kArgMax: return Reduce::Kind::kArgMax;
    default: return Reduce::Kind::kSum;
  }
}

}  // namespace

Tensor Evaluator::cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  const int64_t elements = uniform_number(x) ? 0 : x.elements();
  if (on_host(elements, {&x, 1}, device_computes(x.dtype()) && device_computes(dtype))) return host::cast(x, dtype);
  return wrap(build::cast(graph(), value(x), dtype));
}

// x * 1, x + 0 and a choice that is the same everywhere. Exporters leave many, as masks that hide nothing.
Tensor Evaluator::without_identity(Opcode opcode, std::span<const Tensor> operands, const Dims& shape) {
  if (opcode == Opcode::kSelect) {
    const std::optional<double> condition = uniform_number(operands[0]);
    return condition ? broadcast(operands[*condition != 0 ? 1 : 2], shape) : Tensor();
  }
  const bool commutes = opcode == Opcode::kMul || opcode == Opcode::kAdd;
  if (!commutes && opcode != Opcode::kDiv && opcode != Opcode::kSub) return {};
  const double identity = opcode == Opcode::kMul || opcode == Opcode::kDiv ? 1 : 0;
  if (uniform_number(operands[1]) == identity) return broadcast(operands[0], shape);
  return commutes && uniform_number(operands[0]) == identity ? broadcast(operands[1], shape) : Tensor();
}

Tensor Evaluator::apply(Opcode opcode, std::initializer_list<Tensor> operands, DType result) {
  Dims shape;
  bool uniform = true;
  int64_t largest = 0;
  bool device_can = device_computes(result) && (is_float(result) || !is_float_only(opcode));
  for (const Tensor& operand : operands) {
    shape = broadcast_dims(shape, operand.shape());
    largest = std::max(largest, operand.elements());
    uniform = uniform && operand.on_host() && operand.is_uniform();
    device_can = device_can && device_computes(operand.dtype());
  }
  const int64_t elements = shape.elements();
  if (elements == 0) return Tensor::allocate(result, shape);
  if (Tensor same = without_identity(opcode, operands, shape)) return cast(same, result);
  // The device makes an outer product sooner than the host could send it.
  constexpr int64_t kOuterGrowth = 16;
  const int64_t work = uniform ? 0 : elements > kOuterGrowth * largest ? kOuterGrowth * elements : elements;
  if (on_host(work, operands, device_can)) return host::apply(opcode, operands, shape, result);
  std::vector<Value> values;
  values.reserve(operands.size());
  for (const Tensor& operand : operands) values.push_back(value(operand));
  return wrap(build::apply(graph(), opcode, values, result));
}

Tensor Evaluator::reduce(const Tensor& x, const Dims& axes, Reduction reduction) {
  Dims shape = x.shape();
  Dims kept;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (axes.contains(axis)) {
      shape[axis] = 1;
    } else {
      kept.push_back(axis);
    }
  }
  const DType result = reduction == Reduction::kArgMax ? DType::kInt64 : x.dtype();
  const int64_t rows = shape.elements();
  if (rows == 0) return Tensor::allocate(result, shape);
  if (x.elements() == 0) return neutral(reduction, x.dtype(), shape);
  const bool device_can = device_computes(x.dtype()) && reduction != Reduction::kProduct &&
                          (is_float(x.dtype()) || reduction != Reduction::kMean);
  if (on_host(x.elements(), {&x, 1}, device_can)) {
    const Tensor matrix = host::contiguous(x.permuted(kept + axes)).reshaped({rows, x.elements() / rows});
    return host::reduce(matrix, reduction).reshaped(shape);
  }
  const Tensor wide = is_float(x.dtype()) ? x : cast(x, DType::kInt64);
  return cast(reshape(wrap(build::reduce(graph(), value(wide), axes.vector(), kernel_kind(reduction))), shape), result);
}

Tensor Evaluator::cumulative_sum(const Tensor& x, int64_t axis) {
  if (x.elements() == 0) return x;
  if (on_host(x.elements(), {&x, 1}, device_computes(x.dtype()))) {
    const Dims shape{x.shape().part(0, axis).elements(), x.size(axis), x.shape().from(axis + 1).elements()};
    return host::cumulative_sum(host::contiguous(x).reshaped(shape)).reshaped(x.shape());
  }
  return wrap(build::cumulative_sum(graph(), value(x), axis));
}

Tensor Evaluator::softmax(const Tensor& x, int64_t axis) {
  if (x.elements() == 0) return x;
  if (!on_host(x.elements(), {&x, 1}, x.dtype() != DType::kFloat64)) {
    return wrap(build::softmax(graph(), value(x), axis));
  }
  const Tensor wide = size_bytes(x.dtype()) == 2 ? cast(x, DType::kFloat32) : x;
  const Tensor powers = apply(Opcode::kExp, apply(Opcode::kSub, wide, reduce(wide, {axis}, Reduction::kMax)));
  return apply(Opcode::kDiv, {powers, reduce(powers, {axis}, Reduction::kSum)}, x.dtype());
}

}  // namespace headrace::onnx

// Ops that make a tensor from attributes and sizes.
#include <bit>
#include <cmath>

#include "graph/signal_layers.h"
#include "onnx/operator.h"

namespace headrace::onnx::operators {
namespace {

template <class T>
Tensor list_of(const std::vector<T>& items) {
  Tensor list = Tensor::allocate(dtype_of<T>(), {std::ssize(items)});
  std::ranges::copy(items, list.data<T>());
  return list;
}

Tensor constant(Call& call) {
  expect(call.node().attributes.size() == 1, "It must have one value.");
  const Attribute& value = call.node().attributes[0];
  if (value.name == "value") {
    expect(static_cast<bool>(value.tensor), "Its value must be a tensor.");
    return value.tensor;
  }
  const Tensor list = value.name.starts_with("value_int") ? list_of(value.integers) : list_of(value.floats);
  return value.name.ends_with('s') ? list : call.reshape(list, {});
}

Tensor constant_of_shape(Call& call) {
  const Attribute* value = call.node().find("value");
  if (value == nullptr) return Tensor::filled(DType::kFloat32, call.integers(0), 0);
  expect(value->tensor && value->tensor.elements() == 1, "Its value must be a tensor of one element.");
  return value->tensor.reshaped({}).broadcast(call.integers(0));
}

Tensor range(Call& call) {
  const DType dtype = call.in(0).dtype();
  const std::array bounds{call.in(0), call.in(1), call.in(2)};
  for (const Tensor& bound : bounds) {
    expect(bound.elements() == 1 && bound.dtype() == dtype, "Its inputs must be single numbers of one dtype.");
  }
  call.read(bounds);
  const double first = host::number(bounds[0]);
  const double step = host::number(bounds[2]);
  const double count = std::max(std::ceil((host::number(bounds[1]) - first) / step), 0.0);
  expect(step != 0 && count <= kMostElements, "Its step is 0, or it has over 2^40 elements.");
  Tensor y;
  if (is_float(dtype)) {
    y = Tensor::allocate(DType::kFloat64, {static_cast<int64_t>(count)});
    for (int64_t i = 0; i < y.elements(); ++i) y.data<double>()[i] = first + static_cast<double>(i) * step;
  } else {
    y = counting(static_cast<int64_t>(count), host::integer(bounds[0]), host::integer(bounds[2]));
  }
  y->from_data = bounds[0]->from_data || bounds[2]->from_data;
  return host::cast(y, dtype);
}

// A node's own seed picks another sequence; the run's seed still decides whether two runs are alike.
template <Noise::Kind kKind>
Tensor random(Call& call) {
  const NetworkNode& node = call.node();
  const bool is_like = node.op->name.ends_with("Like");
  const Dims shape = is_like ? call.in(0).shape() : node.integers("shape");
  DType dtype = is_like ? call.in(0).dtype() : DType::kFloat32;
  if (node.find("dtype") != nullptr) dtype = dtype_of_code(node.integer("dtype")).value_or(DType::kBool);
  expect(is_float(dtype), "Its dtype must be a float.");
  if (shape.elements() == 0) return Tensor::allocate(dtype, shape);
  const uint64_t seed = call.seed ^ uint64_t { std::bit_cast<uint32_t>(node.real("seed", 0)) } << 32;
  const Value given = call.number(static_cast<int64_t>(seed), DType::kInt64);
  const Tensor noise = call.wrap(build::noise(call.graph(), given, shape.vector(), kKind, call.draws++));
  const bool is_normal = kKind == Noise::Kind::kNormal;
  const float offset = is_normal ? node.real("mean", 0) : node.real("low", 0);
  const float scale = is_normal ? node.real("scale", 1) : node.real("high", 1) - offset;
  return call.cast(call.apply(Opcode::kAdd, call.apply(Opcode::kMul, noise, scale), offset), dtype);
}

constexpr Operator kOperators[] = {
    {"Constant", constant, "value value_float value_floats value_int value_ints"},
    {"ConstantOfShape", constant_of_shape, "value"},
    {"RandomNormal", random<Noise::Kind::kNormal>, "dtype mean scale seed shape", Operator::Kind::kRandom},
    {"RandomNormalLike", random<Noise::Kind::kNormal>, "dtype mean scale seed", Operator::Kind::kRandom},
    {"RandomUniform", random<Noise::Kind::kUniform>, "dtype high low seed shape", Operator::Kind::kRandom},
    {"RandomUniformLike", random<Noise::Kind::kUniform>, "dtype high low seed", Operator::Kind::kRandom},
    {"Range", range},
};

}  // namespace

std::span<const Operator> sources() { return kOperators; }

}  // namespace headrace::onnx::operators

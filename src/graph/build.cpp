#include "graph/build.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"

namespace headrace::build {

Value reshape(Graph& graph, Value x, const Shape& shape) {
  if (graph[x].as<Reshape>() != nullptr) x = graph[x].operands[0];
  return graph.shape(x) == shape ? x : graph.add(Reshape{.shape = shape}, {x});
}

Value permute(Graph& graph, Value x, const Axes& order) {
  Permute op{.order = order};
  const std::array operands{&graph.type(x)};
  op.infer(operands);  // Composing needs a valid order.
  if (const auto* inner = graph[x].as<Permute>()) {
    op.order = permuted(inner->order, order);
    x = graph[x].operands[0];
  }
  return std::ranges::is_sorted(op.order) ? x : graph.add(std::move(op), {x});
}

Value slice(Graph& graph, Value x, int64_t axis, int64_t start, int64_t length, int64_t step) {
  const Shape& shape = graph.shape(x);
  if (axis >= 0 && axis < std::ssize(shape) && start == 0 && step == 1 && length == shape[axis]) return x;
  return graph.add(Slice{.axis = axis, .start = start, .length = length, .step = step}, {x});
}

Value broadcast(Graph& graph, Value x, const Shape& shape) {
  return graph.shape(x) == shape ? x : graph.add(Broadcast{.shape = shape}, {x});
}

Value move_axis(Graph& graph, Value x, int64_t from, int64_t to) {
  Axes order = identity_axes(graph.type(x).rank());
  if (std::min(from, to) < 0 || std::max(from, to) >= std::ssize(order)) {
    throw ShapeError(fmt::format("{} has no axes {} and {}.", to_string(graph.type(x)), from, to));
  }
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(graph, x, order);
}

Value concat(Graph& graph, const std::vector<Value>& parts, int64_t axis) {
  return parts.size() == 1 ? parts[0] : graph.add(Concat{.axis = axis}, parts);
}

namespace {

// A slice of x, taken from the part that it coincides with if x is a concatenation. Parts that have since been
// replaced are then never computed.
Value kept_slice(Graph& graph, Value x, int64_t axis, int64_t start, int64_t length) {
  if (const auto* joined = graph[x].as<Concat>(); joined != nullptr && joined->axis == axis) {
    int64_t first = 0;
    for (const Value part : graph[x].operands) {
      if (first == start && graph.shape(part)[axis] == length) return part;
      first += graph.shape(part)[axis];
    }
  }
  return slice(graph, x, axis, start, length);
}

Domain domain_of(DType dtype) {
  if (dtype == DType::kFloat64) return Domain::kDouble;
  return is_float(dtype) ? Domain::kFloat : Domain::kInteger;
}

bool is_narrower(Domain a, Domain b) { return a != b && (a == Domain::kInteger || b == Domain::kDouble); }

}  // namespace

Value replace_slice(Graph& graph, Value x, Value part, int64_t axis, int64_t start) {
  const int64_t end = start + graph.shape(part).at(axis);
  const int64_t size = graph.shape(x).at(axis);
  std::vector<Value> parts;
  if (start > 0) parts.push_back(kept_slice(graph, x, axis, 0, start));
  parts.push_back(part);
  if (end < size) parts.push_back(kept_slice(graph, x, axis, end, size - end));
  return concat(graph, parts, axis);
}

Value constant(Graph& graph, float number, const TensorType& type) {
  const Shape shape = type.shape;
  const Value scalar = graph.add(
      Elementwise{.result = {type.dtype, {}}, .program = {{.opcode = Opcode::kConstant, .constant = number}}});
  return broadcast(graph, scalar, shape);
}

Value cast(Graph& graph, Value x, DType dtype) {
  const DType from = graph.dtype(x);
  if (from == dtype) return x;
  if (graph[x].as<Broadcast>() != nullptr) {
    const Shape shape = graph.shape(x);
    return broadcast(graph, cast(graph, graph[x].operands[0], dtype), shape);
  }
  return graph.add(Elementwise{.result = {dtype, graph.shape(x)},
                               .domain = std::max(domain_of(from), domain_of(dtype), is_narrower)},
                   {x});
}

Value apply(Graph& graph, Opcode opcode, const std::vector<Value>& operands, DType result) {
  if (std::ssize(operands) != arity(opcode)) throw ShapeError("An instruction has the wrong number of operands.");
  Elementwise op{.result = {result, {}}, .program = {{.opcode = opcode, .registers = {0, 1, 2}}}};
  op.domain = std::max(is_float_only(opcode) ? Domain::kFloat : Domain::kInteger, domain_of(result), is_narrower);
  for (const Value operand : operands) {
    op.result.shape = broadcast_shapes(op.result.shape, graph.shape(operand));
    op.domain = std::max(op.domain, domain_of(graph.dtype(operand)), is_narrower);
  }
  std::vector<Value> widened;
  widened.reserve(operands.size());
  for (const Value operand : operands) widened.push_back(broadcast(graph, operand, op.result.shape));
  return graph.add(std::move(op), std::move(widened));
}

}  // namespace headrace::build

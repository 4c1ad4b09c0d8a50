#include "passes/matching.h"

#include "graph/build.h"

namespace headrace::rules {

std::optional<Opcode> sole_opcode(const Graph& graph, Value value) {
  const Node& node = graph[value];
  const auto* op = node.as<Elementwise>();
  if (op == nullptr || op->program.size() != 1 || arity(op->program[0].opcode) != std::ssize(node.operands)) return {};
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (op->program[0].registers.at(i) != i || graph.dtype(node.operands[i]) != node.type.dtype) return {};
  }
  return op->program[0].opcode;
}

std::optional<float> constant_at(const Graph& graph, Value value) {
  while (is_view(graph[value].op)) value = graph[value].operands[0];
  if (graph.dtype(value) != DType::kFloat32 || sole_opcode(graph, value) != Opcode::kConstant) return {};
  return graph[value].as<Elementwise>()->program[0].constant;
}

Value cast_source(const Graph& graph, Value value) {
  const auto* op = graph[value].as<Elementwise>();
  return op != nullptr && op->program.empty() && graph[value].operands.size() == 1 ? graph[value].operands[0]
                                                                                   : kNoValue;
}

Value before_widening(Graph& graph, Value value, DType dtype) {
  const ViewChain chain(graph, value);
  const Value narrow = cast_source(graph, chain.source);
  return narrow != kNoValue && graph.dtype(narrow) == dtype ? chain.forward(graph, narrow) : kNoValue;
}

Value repeated_row(Graph& graph, const ViewChain& chain, Value broadcast) {
  if (graph[broadcast].as<Broadcast>() == nullptr) return kNoValue;
  const Value small = graph[broadcast].operands[0];
  const int64_t width = graph.shape(chain.source)[1];
  Shape shape = graph.shape(small);
  if (element_count(shape) == 1) return build::broadcast(graph, build::reshape(graph, small, {}), {width});

  // Followed back through the views, the strides of `small` must come to stand still down the rows.
  shape.insert(shape.begin(), graph.type(broadcast).rank() - shape.size(), 1);
  Strides strides = row_major_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) strides[axis] *= shape[axis] > 1 ? 1 : 0;
  const std::optional<Strides> at_source = chain.backward(graph, strides);
  return at_source == Strides{0, 1} && element_count(shape) == width ? build::reshape(graph, small, {width}) : kNoValue;
}

bool has_kernel(const Graph& graph, const Op& op, const std::vector<Value>& operands,
                const Capabilities& capabilities) {
  std::vector<const TensorType*> types;
  for (const Value operand : operands) types.push_back(operand == kNoValue ? nullptr : &graph.type(operand));
  return capabilities.has_kernel != nullptr && capabilities.has_kernel(op, types);
}

}  // namespace headrace::rules

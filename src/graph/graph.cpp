#include "graph/graph.h"

#include <fmt/format.h>

#include "core/error.h"

namespace headrace {
namespace {

TensorType infer_at(const Graph& graph, Value position, const Op& op, const std::vector<Value>& operands) {
  static thread_local std::vector<const TensorType*> types;  // Kept, since this runs for every node of every size.
  types.clear();
  for (const Value operand : operands) {
    if (operand < kNoValue || operand >= position) {
      throw InternalError(
          fmt::format("Node {} ({}) reads %{}, which is not before it.", position, name_of(op), operand));
    }
    types.push_back(operand == kNoValue ? nullptr : &graph.type(operand));
  }
  return infer_type(op, types);
}

template <class T>
void append_list(const std::vector<T>& list, std::string& key) {
  const auto size = static_cast<uint32_t>(list.size());
  key.append(reinterpret_cast<const char*>(&size), sizeof size);
  key.append(reinterpret_cast<const char*>(list.data()), size * sizeof(T));
}

}  // namespace

Value Graph::add(Op op, std::vector<Value> operands) {
  TensorType type = infer_at(*this, size(), op, operands);
  nodes_.push_back({std::move(op), std::move(operands), std::move(type)});
  return size() - 1;
}

Value Graph::add_input(Layout layout, bool stable) {
  const Value value = add(Input{.index = input_count_, .layout = std::move(layout), .stable = stable});
  ++input_count_;
  return value;
}

Value Graph::add_number(DType dtype) {
  const Value value = add(Number{.index = std::ssize(number_dtypes_), .dtype = dtype});
  number_dtypes_.push_back(dtype);
  return value;
}

void Graph::add_output(Value value) { add_output(value, row_major_strides(shape(value))); }

void Graph::add_output(Value value, Strides strides, int32_t phase) {
  if (strides.size() != shape(value).size() || !Layout{dtype(value), shape(value), strides}.is_dense()) {
    throw ShapeError(fmt::format("The strides {} are not dense for an output of shape {}.", to_string(strides),
                                 to_string(shape(value))));
  }
  outputs_.push_back({value, std::move(strides), phase});
}

Graph Graph::empty_like() const {
  Graph graph;
  graph.input_count_ = input_count_;
  graph.number_dtypes_ = number_dtypes_;
  graph.nodes_.reserve(nodes_.size());
  return graph;
}

std::string Graph::key() const {
  std::string key;
  for (const Node& node : nodes_) {
    append_key(node.op, key);
    append_list(node.operands, key);
  }
  for (const Output& output : outputs_) {
    key += "->" + std::to_string(output.value) + "@" + std::to_string(output.phase) + ":";
    append_list(output.strides, key);
  }
  return key;
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    text += fmt::format("%{}: {} = {}", value, to_string(node.type), to_string(node.op));
    for (const Value operand : node.operands) text += operand == kNoValue ? " _" : fmt::format(" %{}", operand);
    text += '\n';
  }
  for (const Output& output : graph.outputs()) text += fmt::format("output %{}\n", output.value);
  return text;
}

void check_graph(const Graph& graph) {
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (infer_at(graph, value, node.op, node.operands) != node.type) {
      throw InternalError(fmt::format("Node {} ({}) does not have the type its rule gives.", value, name_of(node.op)));
    }
  }
}

}  // namespace headrace

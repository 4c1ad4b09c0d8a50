#include "plan/wishes.h"

#include "graph/view_chain.h"

namespace headrace {
namespace {

std::optional<Strides> passed_back(const Graph& graph, Value value, const Strides& wish, Value operand) {
  const Node& node = graph[value];
  if (node.as<Reshape>() != nullptr || node.as<Permute>() != nullptr) return strides_before_view(graph, value, wish);
  if (node.as<Slice>() == nullptr && node.as<Concat>() == nullptr) return std::nullopt;
  // An axis of size 1 has no place in the wish, so it goes outermost, where a slice of it is dense.
  const Axes order = memory_order(node.type.shape, wish);
  Axes moved;
  for (const bool single : {true, false}) {
    for (const int64_t axis : order) {
      if ((node.type.shape[axis] == 1) == single) moved.push_back(axis);
    }
  }
  return dense_strides(graph.shape(operand), moved);
}

}  // namespace

std::vector<std::optional<Strides>> wished_strides(const Graph& graph) {
  std::vector<std::optional<Strides>> wishes(graph.size());
  for (Value value = graph.size(); value-- > 0;) {
    const Node& node = graph[value];
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Value operand = node.operands[i];
      if (operand == kNoValue || wishes[operand] || graph[operand].as<Input>() != nullptr) continue;
      if (needs_rows(node.op, i)) {
        wishes[operand] = row_major_strides(graph.shape(operand));
      } else if (wishes[value]) {
        wishes[operand] = passed_back(graph, value, *wishes[value], operand);
      }
    }
  }
  return wishes;
}

}  // namespace headrace

#include "gradients/flow.h"

#include <algorithm>

#include "gradients/rules.h"
#include "gradients/slopes.h"

namespace headrace::gradients {

bool flows(const Graph& graph, Value value, size_t position) {
  const Node& node = graph[value];
  const Value operand = node.operands[position];
  if (operand == kNoValue || !is_float(node.type.dtype) || !is_float(graph.dtype(operand))) return false;
  const auto* elementwise = node.as<Elementwise>();
  if (elementwise != nullptr && elementwise->program.size() == 1) {
    return !is_flat(elementwise->program[0].opcode, position);
  }
  return node.as<Detach>() == nullptr;
}

void Tracker::add_source(Value input) {
  needs_.resize(std::max<size_t>(needs_.size(), input + 1));
  needs_[input] = true;
}

void Tracker::catch_up(const Graph& graph) {
  needs_.resize(graph.size());
  for (; seen_ < graph.size(); ++seen_) {
    const std::vector<Value>& operands = graph[seen_].operands;
    for (size_t i = 0; i < operands.size() && !needs_[seen_]; ++i) {
      needs_[seen_] = flows(graph, seen_, i) && needs_[operands[i]];
    }
  }
}

bool Tracker::needs_gradient(const Graph& graph, Value value) {
  catch_up(graph);
  return value != kNoValue && needs_[value];
}

bool Tracker::has_rules_for_new_nodes(const Graph& graph) {
  catch_up(graph);
  bool has_rules = true;
  for (; checked_ < graph.size(); ++checked_) {
    const std::vector<Value>& operands = graph[checked_].operands;
    for (size_t i = 0; i < operands.size() && needs_[checked_]; ++i) {
      if (flows(graph, checked_, i) && needs_[operands[i]] && !has_rule(graph, checked_, i)) has_rules = false;
    }
  }
  return has_rules;
}

std::vector<bool> reached_from(const Graph& graph, std::span<const Value> values) {
  std::vector<bool> reached(graph.size());
  for (const Value value : values) reached[value] = true;
  for (Value value = graph.size(); value-- > 0;) {
    const std::vector<Value>& operands = graph[value].operands;
    for (size_t i = 0; i < operands.size() && reached[value]; ++i) {
      if (flows(graph, value, i)) reached[operands[i]] = true;
    }
  }
  return reached;
}

}  // namespace headrace::gradients

#include "passes/rewriter.h"

#include <fmt/core.h>

#include <numeric>
#include <utility>

#include "core/error.h"

namespace headrace {

Rewriter::Rewriter(Graph graph)
    : graph_(std::move(graph)), uses_(graph_.size()), replacement_(graph_.size(), kNoValue), order_(graph_.size()) {
  for (const Output& output : graph_.outputs()) ++uses_[output.value];
  for (Value value = graph_.size(); value-- > 0;) {
    if (uses_[value] == 0) continue;
    for (const Value operand : graph_[value].operands) {
      if (operand != kNoValue) ++uses_[operand];
    }
  }
  std::iota(order_.begin(), order_.end(), 0);
  settle();
}

Value Rewriter::resolve(Value value) const {
  while (value != kNoValue && replacement_[value] != kNoValue) value = replacement_[value];
  return value;
}

const Node& Rewriter::visit(Value value) {
  Node& node = graph_.nodes_[value];
  for (Value& operand : node.operands) operand = resolve(operand);
  return node;
}

void Rewriter::retain(Value value, int32_t count) {
  if (std::exchange(uses_[value], uses_[value] + count) > 0) return;
  for (const Value operand : visit(value).operands) {
    if (operand != kNoValue) retain(operand, 1);
  }
}

void Rewriter::release_operands(Value value) {
  for (const Value operand : visit(value).operands) {
    if (operand != kNoValue && --uses_[operand] == 0) release_operands(operand);
  }
}

void Rewriter::replace(Value old_value, Value new_value) {
  if (graph_.type(old_value) != graph_.type(new_value)) {
    throw InternalError(fmt::format("A rewrite turned {} {} into {}.", name_of(graph_[old_value].op),
                                    to_string(graph_.type(old_value)), to_string(graph_.type(new_value))));
  }
  uses_.resize(graph_.size());
  replacement_.resize(graph_.size(), kNoValue);
  new_value = resolve(new_value);
  retain(new_value, std::exchange(uses_[old_value], 0));
  release_operands(old_value);
  replacement_[old_value] = new_value;
  changed_ = true;
}

void Rewriter::apply(Rule rule) {
  for (const Value value : order_) {
    if (uses_[value] == 0) continue;
    visit(value);
    const Value result = rule(*this, value);
    if (result != kNoValue && result != value) replace(value, result);
  }
}

void Rewriter::place(Value value, std::vector<bool>& placed, std::vector<Value>& order) {
  if (value == kNoValue || placed[value] || uses_[value] == 0) return;
  placed[value] = true;
  for (const Value operand : visit(value).operands) place(operand, placed, order);
  order.push_back(value);
}

void Rewriter::settle() {
  if (!std::exchange(changed_, false)) return;
  std::vector<bool> placed(graph_.size());
  std::vector<Value> order;
  order.reserve(order_.size());
  for (const Value value : order_) place(resolve(value), placed, order);
  order_ = std::move(order);
}

Graph Rewriter::finish() && {
  settle();
  Graph result = graph_.empty_like();
  std::vector<Value> renamed(graph_.size(), kNoValue);
  for (const Value value : order_) {
    Node& node = graph_.nodes_[value];
    for (Value& operand : node.operands) operand = operand == kNoValue ? kNoValue : renamed[operand];
    renamed[value] = result.size();
    result.nodes_.push_back(std::move(node));
  }
  for (const Output& output : graph_.outputs())
    result.outputs_.push_back({renamed[resolve(output.value)], output.strides, output.phase});
  return result;
}

}  // namespace headrace

// A graph under rewriting. Nodes are only ever added; a replaced node forwards to its replacement and dies.
#pragma once

#include "graph/graph.h"

namespace headrace {

class Rewriter {
 public:
  // Looks at one live node. Returns a value of the same type to replace it with, or kNoValue.
  using Rule = Value (*)(Rewriter&, Value);

  explicit Rewriter(Graph graph);

  // Add nodes here. Those that no replacement comes to use are ignored.
  Graph& graph() { return graph_; }
  // The live nodes in an order in which they can run, as of the last settle().
  const std::vector<Value>& order() const { return order_; }
  // Operands of live nodes, and outputs, that name this value.
  int32_t uses(Value value) const { return uses_[value]; }

  // Points the node's operands at their replacements. A pass calls it on each node before looking at it.
  const Node& visit(Value value);
  void replace(Value old_value, Value new_value);
  // Offers every live node to the rule, operands first.
  void apply(Rule rule);
  // Puts each new node just before its first user and drops the dead ones.
  void settle();
  Graph finish() &&;

 private:
  Value resolve(Value value) const;
  void retain(Value value, int32_t count);
  void release_operands(Value value);
  void place(Value value, std::vector<bool>& placed, std::vector<Value>& order);

  Graph graph_;
  std::vector<int32_t> uses_;
  std::vector<Value> replacement_;
  std::vector<Value> order_;
  bool changed_ = true;
};

}  // namespace headrace

// Where gradients flow in a graph, and which ops can pass them on.
#pragma once

#include <span>

#include "graph/graph.h"

namespace headrace::gradients {

// The node's result depends smoothly on the operand in this position.
bool flows(const Graph& graph, Value value, size_t position);

// Follows a graph as it grows, and knows which of its values depend on an input that wants a gradient.
class Tracker {
 public:
  void add_source(Value input);
  bool needs_gradient(const Graph& graph, Value value);
  // Every node since the last call either has a gradient rule or needs none.
  bool has_rules_for_new_nodes(const Graph& graph);

 private:
  void catch_up(const Graph& graph);

  std::vector<bool> needs_;
  Value seen_ = 0, checked_ = 0;
};

// For each value, whether the gradients of these values reach it. They reach themselves.
std::vector<bool> reached_from(const Graph& graph, std::span<const Value> values);

}  // namespace headrace::gradients

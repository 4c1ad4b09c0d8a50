// The reshapes and permutes between a value and the node that computes its elements.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace headrace {

struct ViewChain {
  Value source = kNoValue;
  std::vector<Value> views;  // From the value back to the source.

  ViewChain(const Graph& graph, Value value);

  // Shows x, which has the source's shape, as the value shows the source.
  Value forward(Graph& graph, Value x) const;
  // Shows x, which has the value's shape, in the source's shape.
  Value backward(Graph& graph, Value x) const;
  // The same for strides, unless a reshape cannot be expressed in them.
  std::optional<Strides> backward(const Graph& graph, Strides strides) const;
  // The value shows each element where the source has it.
  bool changes_nothing(const Graph& graph) const;
};

// The strides of a reshape's or permute's operand that give the view these.
std::optional<Strides> strides_before_view(const Graph& graph, Value view, const Strides& strides);

}  // namespace headrace

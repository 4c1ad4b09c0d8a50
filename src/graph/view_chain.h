// The reshapes and permutes between a value and the node that computes its elements.
#pragma once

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
};

}  // namespace headrace

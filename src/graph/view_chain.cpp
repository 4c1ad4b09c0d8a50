#include "graph/view_chain.h"

#include "graph/build.h"

namespace headrace {

ViewChain::ViewChain(const Graph& graph, Value value) : source(value) {
  while (graph[source].as<Reshape>() != nullptr || graph[source].as<Permute>() != nullptr) {
    views.push_back(source);
    source = graph[source].operands[0];
  }
}

Value ViewChain::forward(Graph& graph, Value x) const {
  for (size_t i = views.size(); i-- > 0;) {
    const Node view = graph[views[i]];
    const auto* permute = view.as<Permute>();
    x = permute != nullptr ? build::permute(graph, x, permute->order) : build::reshape(graph, x, view.type.shape);
  }
  return x;
}

Value ViewChain::backward(Graph& graph, Value x) const {
  for (const Value view : views) {
    const auto* permute = graph[view].as<Permute>();
    x = permute != nullptr ? build::permute(graph, x, inverse_axes(permute->order))
                           : build::reshape(graph, x, Shape(graph.shape(graph[view].operands[0])));
  }
  return x;
}

}  // namespace headrace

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

std::optional<Strides> ViewChain::backward(const Graph& graph, Strides strides) const {
  for (const Value view : views) {
    std::optional<Strides> before = strides_before_view(graph, view, strides);
    if (!before) return std::nullopt;
    strides = std::move(*before);
  }
  return strides;
}

bool ViewChain::changes_nothing(const Graph& graph) const {
  if (views.empty()) return true;
  const Layout shown = Layout::row_major(graph.type(views.front()));
  const std::optional<Strides> strides = backward(graph, shown.strides);
  return strides && shown.coincides_with({shown.dtype, graph.shape(source), *strides});
}

std::optional<Strides> strides_before_view(const Graph& graph, Value view, const Strides& strides) {
  if (const auto* permute = graph[view].as<Permute>()) return permuted(strides, inverse_axes(permute->order));
  return reshape_strides(graph.shape(view), strides, graph.shape(graph[view].operands[0]));
}

}  // namespace headrace

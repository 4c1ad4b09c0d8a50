// Lets capture add a run of a Graph's nodes once more, on other operands: headrace/capture/fragments.py.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings.h"
#include "graph/graph.h"

namespace headrace {
namespace {

// The values, and those that they are views of, which the graph's builders may read in their place. Equal keys say
// that the views and the types are the same, and so is which of them coincide.
std::optional<std::pair<std::vector<Value>, nb::bytes>> with_their_sources(const Graph& graph,
                                                                           const std::vector<Value>& values) {
  std::vector<Value> sources;
  std::string key;
  for (Value value : values) {
    while (true) {
      key += std::to_string(std::ranges::find(sources, value) - sources.begin()) + to_string(graph.type(value));
      sources.push_back(value);
      if (!is_view(graph[value].op)) break;
      append_key(graph[value].op, key);
      value = graph[value].operands[0];
    }
    // Builders look inside these as well.
    if (graph[value].as<Concat>() != nullptr || graph[value].as<Pad>() != nullptr) return {};
    key += ';';
  }
  return std::pair{std::move(sources), nb::bytes(key.data(), key.size())};
}

bool reads_only(const Graph& graph, Value first, const std::vector<Value>& sources) {
  for (Value value = first; value < graph.size(); ++value) {
    for (const Value operand : graph[value].operands) {
      if (operand != kNoValue && operand < first && std::ranges::count(sources, operand) == 0) return false;
    }
  }
  return true;
}

// Inputs and numbers among the nodes become new ones.
void repeat(Graph& graph, Value first, Value end, const std::vector<Value>& old_sources,
            const std::vector<Value>& new_sources) {
  const Value shift = graph.size() - first;
  for (Value value = first; value < end; ++value) {
    const Node& node = graph[value];
    if (const auto* input = node.as<Input>()) {
      graph.add_input(input->layout, input->stable);
    } else if (const auto* number = node.as<Number>()) {
      graph.add_number(number->dtype);
    } else {
      std::vector<Value> operands = node.operands;
      for (Value& operand : operands) {
        if (operand >= first) {
          operand += shift;
        } else if (operand != kNoValue) {
          operand = new_sources.at(std::ranges::find(old_sources, operand) - old_sources.begin());
        }
      }
      graph.add(node.op, std::move(operands));
    }
  }
}

}  // namespace

void bind_fragments(nb::module_& module) {
  nb::borrow<nb::class_<Graph>>(module.attr("Graph"))
      .def("size", &Graph::size)
      .def("with_their_sources", with_their_sources)
      .def("reads_only", reads_only)
      .def("repeat", repeat);
}

}  // namespace headrace

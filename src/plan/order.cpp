#include "plan/order.h"

#include <algorithm>

namespace headrace {
namespace {

class Scheduler {
 public:
  explicit Scheduler(const Graph& graph)
      : graph_(graph), source_(graph.size()), readers_(graph.size()), done_(graph.size()) {
    for (Value value = 0; value < graph.size(); ++value) {
      const Node& node = graph[value];
      source_[value] = is_view(node.op) ? source_[node.operands[0]] : value;
      if (is_view(node.op)) continue;
      for (const Value operand : node.operands) {
        if (operand != kNoValue) readers_[source_[operand]].push_back(value);
      }
    }
  }

  std::vector<Value> run() && {
    for (Value value = 0; value < graph_.size(); ++value) {
      const Node& node = graph_[value];
      for (size_t i = 0; i < node.operands.size() && !done_[value]; ++i) {
        if (node.operands[i] != kNoValue && may_overwrite(node.op, i)) hoist_readers(source_[node.operands[i]], value);
      }
      emit(value);
    }
    return std::move(order_);
  }

 private:
  bool is_ready(Value value) const {
    return std::ranges::all_of(graph_[value].operands, [&](Value operand) {
      return operand == kNoValue || done_[source_[operand]] || is_given(graph_[source_[operand]].op);
    });
  }

  void hoist_readers(Value source, Value writer) {
    if (is_given(graph_[source].op)) return;
    int64_t bytes = 0;
    for (const Value reader : readers_[source]) {
      if (reader == writer || done_[reader]) continue;
      bytes += graph_.type(reader).bytes();
      if (!is_ready(reader) || bytes >= graph_.type(source).bytes()) return;
    }
    for (const Value reader : readers_[source]) {
      if (reader != writer) emit(reader);
    }
  }

  void emit(Value value) {
    if (value == kNoValue || done_[value]) return;
    done_[value] = true;
    for (const Value operand : graph_[value].operands) emit(operand);
    order_.push_back(value);
  }

  const Graph& graph_;
  std::vector<Value> source_;
  std::vector<std::vector<Value>> readers_;
  std::vector<bool> done_;
  std::vector<Value> order_;
};

}  // namespace

std::vector<Value> execution_order(const Graph& graph) { return Scheduler(graph).run(); }

std::vector<int32_t> phase_of_each(const Graph& graph) {
  std::vector<int32_t> phases(graph.size(), graph.outputs().empty() ? 0 : graph.outputs().back().phase);
  for (const Output& output : graph.outputs()) phases[output.value] = std::min(phases[output.value], output.phase);
  for (Value value = graph.size(); value-- > 0;) {
    for (const Value operand : graph[value].operands) {
      if (operand != kNoValue) phases[operand] = std::min(phases[operand], phases[value]);
    }
  }
  return phases;
}

}  // namespace headrace

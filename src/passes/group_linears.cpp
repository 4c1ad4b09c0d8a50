#include <algorithm>
#include <map>

#include "graph/build.h"
#include "ops/product_sum.h"
#include "passes/rules.h"

namespace headrace::rules {
namespace {

// A given weight, or one with given low-rank corrections added.
bool is_weight(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (is_given(node.op)) return true;
  const bool is_sum = node.as<MatMul>() != nullptr && ProductSum::has_these(node.operands.size());
  return (is_sum || node.as<Reshape>() != nullptr) &&
         std::ranges::all_of(node.operands, [&](Value operand) { return is_weight(graph, operand); });
}

bool can_group(const Graph& graph, const Node& node) {
  const auto* linear = node.as<Linear>();
  if (linear == nullptr || linear->activation != Activation::kNone || linear->gated ||
      node.operands[Linear::kResidual] != kNoValue) {
    return false;
  }
  // Weights are ready wherever the group runs, and whole vectors keep every part aligned.
  const Value bias = node.operands[Linear::kBias];
  return is_weight(graph, node.operands[Linear::kWeight]) && (bias == kNoValue || is_given(graph[bias].op)) &&
         node.type.shape[1] * size_bytes(node.type.dtype) % kVectorBytes == 0;
}

void merge(Rewriter& rewriter, const std::vector<Value>& linears) {
  Graph& graph = rewriter.graph();
  std::vector<Value> operands{rewriter.visit(linears[0]).operands[Linear::kX]};
  for (const Value linear : linears) {
    operands.push_back(graph[linear].operands[Linear::kWeight]);
    operands.push_back(graph[linear].operands[Linear::kBias]);
  }
  const Linear first = *graph[linears[0]].as<Linear>();
  const Value group = graph.add(GroupedLinear{.allow_tf32 = first.allow_tf32, .allow_fp8 = first.allow_fp8}, operands);
  int64_t start = 0;
  for (const Value linear : linears) {
    const int64_t width = graph.shape(linear)[1];
    rewriter.replace(linear, build::slice(graph, group, 1, start, width));
    start += width;
  }
}

}  // namespace

// Products of one input become one launch: queries, keys and values; the keys and values of every cross-attention; the
// time embedding of every block. A group computes its later parts early and holds them, so parts that are not
// neighbours join only if their result is no larger than their weight, and that weight need not be made.
void group_linears(Rewriter& rewriter, const Capabilities& capabilities) {
  const Graph& graph = rewriter.graph();
  std::vector<std::vector<Value>> groups;
  std::map<std::tuple<Value, bool, bool>, size_t> open_group;
  Value previous_kernel = kNoValue;
  for (const Value value : rewriter.order()) {
    const Node& node = graph[value];
    if (is_view(node.op) || is_weight(graph, value)) continue;
    if (can_group(graph, node)) {
      const Value x = node.operands[Linear::kX];
      const auto [open, is_new] =
          open_group.try_emplace({x, node.as<Linear>()->allow_tf32, node.as<Linear>()->allow_fp8});
      const bool is_small =
          graph.shape(x)[0] <= graph.shape(x)[1] && is_given(graph[node.operands[Linear::kWeight]].op);
      if (is_new || std::ssize(groups[open->second]) >= capabilities.max_grouped_linears ||
          !(is_small || groups[open->second].back() == previous_kernel)) {
        open->second = groups.size();
        groups.emplace_back();
      }
      groups[open->second].push_back(value);
    }
    previous_kernel = value;
  }
  for (const std::vector<Value>& group : groups) {
    if (group.size() > 1) merge(rewriter, group);
  }
}

}  // namespace headrace::rules

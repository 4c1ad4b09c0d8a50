#include "passes/fp8.h"

namespace headrace {
namespace {

// For each unit of depth, rounding moves 3 * (rows + columns) bytes and saves half the time of 2 * rows * columns
// FLOPs. On an H100 those are even where rows * columns / (rows + columns) is about 700.
constexpr int64_t kLeastReuse = 900;
// Below it, a tile's time goes to its epilogue.
constexpr int64_t kLeastDepth = 1024;
// This leaves attention to a prompt as it is.
constexpr int64_t kLeastTokens = 1024;

void mark(const Graph& graph, Node& node) {
  if (size_bytes(node.type.dtype) != 2) return;
  if (auto* linear = std::get_if<Linear>(&node.op)) {
    const int64_t rows = node.type.shape[0];
    const Shape& weight = graph.shape(node.operands[Linear::kWeight]);
    linear->allow_fp8 = rows * weight[0] >= kLeastReuse * (rows + weight[0]) && weight[1] >= kLeastDepth;
  } else if (auto* attention = std::get_if<Attention>(&node.op)) {
    attention->allow_fp8 = std::min(node.type.shape[1], graph.shape(node.operands[Attention::kKey])[1]) >= kLeastTokens;
  }
}

}  // namespace

Graph allow_fp8(const Graph& graph) {
  Graph marked = graph.empty_like();
  for (Value value = 0; value < graph.size(); ++value) {
    Node node = graph[value];
    mark(graph, node);
    marked.add(std::move(node.op), std::move(node.operands));
  }
  for (const Output& output : graph.outputs()) marked.add_output(output.value, output.strides, output.phase);
  return marked;
}

}  // namespace headrace

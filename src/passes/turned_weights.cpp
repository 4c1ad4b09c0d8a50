// Spares the backward pass its turned copies of 16-bit weights, where the device can multiply by them as they lie.
#include "graph/build.h"
#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {

// linear(dy, turned(weight)) + residual -> matmul(dy, weight) + residual
void drop_turned_weights(Rewriter& rewriter, const Capabilities& capabilities) {
  Graph& graph = rewriter.graph();
  const auto lifted = [&](Value x) { return build::reshape(graph, x, {1, 1, graph.shape(x)[0], graph.shape(x)[1]}); };
  for (const Value value : rewriter.order()) {
    if (graph[value].as<Linear>() == nullptr) continue;
    const Node node = rewriter.visit(value);
    const Linear& op = *node.as<Linear>();
    const Node& shown = graph[node.operands[Linear::kWeight]];
    if (op.activation != Activation::kNone || op.gated || node.operands[Linear::kBias] != kNoValue ||
        shown.as<Reshape>() == nullptr) {
      continue;
    }
    const Node& turned = graph[shown.operands[0]];
    const auto* pack = turned.as<PackWeight>();
    const Shape matrix{shown.type.shape[1], shown.type.shape[0]};
    if (pack == nullptr || !pack->transposed ||
        graph.type(turned.operands[0]) != TensorType{pack->dtype, {matrix[0], matrix[1], 1, 1}}) {
      continue;
    }
    const Value weight = build::reshape(graph, turned.operands[0], {1, 1, matrix[0], matrix[1]});
    std::vector operands{lifted(node.operands[Linear::kX]), weight};
    const MatMul product{.allow_tf32 = op.allow_tf32};
    if (!has_kernel(graph, product, operands, capabilities)) continue;
    if (const Value residual = node.operands[Linear::kResidual]; residual != kNoValue) {
      operands.insert(operands.end(), {lifted(residual), kNoValue});
    }
    rewriter.replace(value, build::reshape(graph, graph.add(product, operands), node.type.shape));
  }
}

}  // namespace headrace::rules

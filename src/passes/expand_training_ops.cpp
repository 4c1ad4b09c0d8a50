#include "gradients/expand.h"
#include "passes/rules.h"

namespace headrace::rules {

// An op of training for which the back end has no kernel becomes the ordinary ops that define it.
void expand_training_ops(Rewriter& rewriter, const Capabilities& capabilities) {
  Graph& graph = rewriter.graph();
  std::vector<const TensorType*> types;
  for (const Value value : rewriter.order()) {
    if (!is_training_op(graph[value].op)) continue;
    const Node& node = rewriter.visit(value);
    types.clear();
    for (const Value operand : node.operands) types.push_back(operand == kNoValue ? nullptr : &graph.type(operand));
    if (capabilities.has_kernel == nullptr || !capabilities.has_kernel(node.op, types)) {
      rewriter.replace(value, gradients::expand(graph, value));
    }
  }
}

}  // namespace headrace::rules

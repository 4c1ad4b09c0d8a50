#include "gradients/expand.h"
#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {

// An op of training for which the back end has no kernel becomes the ordinary ops that define it.
void expand_training_ops(Rewriter& rewriter, const Capabilities& capabilities) {
  Graph& graph = rewriter.graph();
  for (const Value value : rewriter.order()) {
    if (!is_training_op(graph[value].op)) continue;
    const Node& node = rewriter.visit(value);
    if (!has_kernel(graph, node.op, node.operands, capabilities))
      rewriter.replace(value, gradients::expand(graph, value));
  }
}

}  // namespace headrace::rules

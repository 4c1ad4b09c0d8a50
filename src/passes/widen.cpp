#include "passes/widen.h"

#include "graph/build.h"

namespace headrace {

Graph widen_float16(const Graph& graph) {
  Graph wide = graph.empty_like();
  std::vector<Value> renamed(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    Node node = graph[value];
    for (Value& operand : node.operands) {
      if (operand == kNoValue) continue;
      Value& source = renamed[operand];
      if (wide.dtype(source) == DType::kFloat16) source = build::cast(wide, source, DType::kFloat32);
      operand = source;
    }
    if (auto* op = std::get_if<Elementwise>(&node.op); op != nullptr && op->result.dtype == DType::kFloat16) {
      op->result.dtype = DType::kFloat32;
    }
    // TF32 has float16's precision and float32's range, which is all that was missing.
    std::visit(
        [&](auto& op) {
          if constexpr (requires { op.allow_tf32; }) op.allow_tf32 |= node.type.dtype == DType::kFloat16;
        },
        node.op);
    renamed[value] = wide.add(std::move(node.op), std::move(node.operands));
  }
  for (const Output& output : graph.outputs()) {
    wide.add_output(build::cast(wide, renamed[output.value], graph.dtype(output.value)), output.strides);
  }
  return wide;
}

}  // namespace headrace

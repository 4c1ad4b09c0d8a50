// Rewrites of what surrounds a layer norm that a model spells out: its casts, its scale and its offset.
#include <algorithm>

#include "graph/build.h"
#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {
namespace {

// `value`, before it was rounded from float32.
Value before_rounding(const Graph& graph, Value value) {
  const Value wide = cast_source(graph, value);
  return wide != kNoValue && graph.dtype(wide) == DType::kFloat32 ? wide : value;
}

// Offers `amend` the operands of a layer norm that `opcode` combines with one row, and that row.
template <class Amend>
Value fuse_row(Rewriter& rewriter, Value value, Opcode opcode, Amend amend) {
  Graph& graph = rewriter.graph();
  const auto* op = graph[value].as<Elementwise>();
  if (op == nullptr || op->program.size() != 1 || op->program[0].opcode != opcode ||
      op->program[0].registers[0] == op->program[0].registers[1] || graph[value].operands.size() != 2) {
    return kNoValue;
  }
  for (size_t side = 0; side < 2; ++side) {
    const ViewChain chain(graph, graph[value].operands[side]);
    Node node = graph[chain.source];
    const auto* norm = node.as<LayerNorm>();
    if (norm == nullptr || norm->activation != Activation::kNone || node.operands[LayerNorm::kBias] != kNoValue ||
        node.type.dtype != graph.dtype(value) || !is_private(rewriter, chain)) {
      continue;
    }
    const Value weight = node.operands[LayerNorm::kWeight];
    if (weight != kNoValue && graph.dtype(weight) != node.type.dtype) continue;
    const Value row = repeated_row(graph, chain, graph[value].operands[1 - side]);
    if (row == kNoValue || !is_compute_float(graph.dtype(row))) continue;
    amend(node.operands, row, node.type.dtype);
    return chain.forward(graph, graph.add(node.op, node.operands));
  }
  return kNoValue;
}

}  // namespace

// narrow(op(widen(x))) -> op(x), for the ops whose kernels already work in float32 and round once.
Value drop_widening(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const Value wide = cast_source(graph, value);
  const DType dtype = graph.dtype(value);
  if (wide == kNoValue || graph.dtype(wide) != DType::kFloat32 || !is_compute_float(dtype)) return kNoValue;
  const ViewChain chain(graph, wide);
  Node node = graph[chain.source];
  if ((node.as<LayerNorm>() == nullptr && node.as<ResizeNearest>() == nullptr) || !is_private(rewriter, chain)) {
    return kNoValue;
  }
  for (Value& operand : node.operands) {
    if (operand == kNoValue) continue;
    operand = before_widening(graph, operand, dtype);
    if (operand == kNoValue) return kNoValue;
  }
  return chain.forward(graph, graph.add(node.op, node.operands));
}

// layer_norm(x) * row + row -> layer_norm with that weight and bias. Several factors are multiplied in float32 and
// rounded once, since the error of a rounded weight is the same in every row.
Value fuse_affine(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const Value scaled = fuse_row(rewriter, value, Opcode::kMul, [&](auto& operands, Value row, DType dtype) {
    Value& weight = operands[LayerNorm::kWeight];
    if (weight != kNoValue)
      row = build::apply(graph, Opcode::kMul, {before_rounding(graph, weight), row}, DType::kFloat32);
    // Not build::cast, which would round a number before it is broadcast, where the next factor cannot undo that.
    weight = graph.dtype(row) == dtype ? row : graph.add(Elementwise{.result = {dtype, graph.shape(row)}}, {row});
  });
  if (scaled != kNoValue) return scaled;
  return fuse_row(rewriter, value, Opcode::kAdd, [&](auto& operands, Value row, DType dtype) {
    operands[LayerNorm::kBias] = build::cast(graph, row, dtype);
  });
}

}  // namespace headrace::rules

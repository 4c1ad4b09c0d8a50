// Rewrites of a product with a low-rank correction beside it, which is how an unfused LoRA reaches the graph.
#include "graph/build.h"
#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {
namespace {

// The two operands of a node that is just this instruction.
std::optional<std::array<Value, 2>> operands_of(const Graph& graph, Value value, Opcode opcode) {
  const Node& node = graph[value];
  const auto* op = node.as<Elementwise>();
  if (op == nullptr || op->program.size() != 1 || op->program[0].opcode != opcode || node.operands.size() != 2 ||
      op->program[0].registers[0] == op->program[0].registers[1]) {
    return {};
  }
  return std::array{node.operands[0], node.operands[1]};
}

// The product with no epilogue that `value` shows in another shape, if nothing else reads it.
Value private_linear(Rewriter& rewriter, Value value) {
  const Graph& graph = rewriter.graph();
  const Value source = graph[value].as<Reshape>() != nullptr ? graph[value].operands[0] : value;
  const auto* op = graph[source].as<Linear>();
  const bool matches = op != nullptr && op->activation == Activation::kNone && !op->gated &&
                       graph[source].operands[Linear::kResidual] == kNoValue && rewriter.uses(value) == 1 &&
                       rewriter.uses(source) == 1;
  return matches ? source : kNoValue;
}

// The one number that a broadcast repeats.
Value repeated_number(const Graph& graph, Value value) {
  const bool matches = graph[value].as<Broadcast>() != nullptr && graph.shape(graph[value].operands[0]).empty();
  return matches ? graph[value].operands[0] : kNoValue;
}

}  // namespace

// x W^T + (x A^T) B^T * s -> x (W + B (s A))^T, where that is no more work. The sum is made anew on each run, so it is
// never stale, and the one product that is left can take a gate or a residual.
Value merge_low_rank(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const auto terms = operands_of(graph, value, Opcode::kAdd);
  const auto factors = terms ? operands_of(graph, (*terms)[1], Opcode::kMul) : std::nullopt;
  if (!factors || rewriter.uses((*terms)[1]) != 1) return kNoValue;
  const Value base = private_linear(rewriter, (*terms)[0]);
  const Value up = private_linear(rewriter, (*factors)[0]);
  const Value scale = repeated_number(graph, (*factors)[1]);
  if (base == kNoValue || up == kNoValue || scale == kNoValue) return kNoValue;
  const Value down = private_linear(rewriter, graph[up].operands[Linear::kX]);
  const DType dtype = graph.dtype(value);
  if (down == kNoValue || graph[down].operands[Linear::kX] != graph[base].operands[Linear::kX] ||
      graph[down].operands[Linear::kBias] != kNoValue || graph[up].operands[Linear::kBias] != kNoValue ||
      graph.type(up) != graph.type(base) || graph.dtype(base) != dtype || graph.dtype((*terms)[1]) != dtype ||
      graph.shape(graph[up].operands[Linear::kX]) != graph.shape(down)) {
    return kNoValue;
  }
  Node merged = graph[base];
  const Value weight = merged.operands[Linear::kWeight];
  const int64_t rows = graph.shape(base)[0];
  const int64_t out = graph.shape(weight)[0];
  const int64_t in = graph.shape(weight)[1];
  if (rows * (in + out) < in * out) return kNoValue;

  const Value turned = build::permute(graph, graph[down].operands[Linear::kWeight], {1, 0});
  const Value scaled = build::apply(graph, Opcode::kMul, {turned, scale}, dtype);
  merged.operands[Linear::kWeight] =
      graph.add(Linear{}, {graph[up].operands[Linear::kWeight], scaled, kNoValue, weight});
  return build::reshape(graph, graph.add(merged.op, merged.operands), Shape(graph.shape(value)));
}

}  // namespace headrace::rules

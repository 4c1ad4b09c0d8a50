// Rewrites of a product with a low-rank correction beside it, which is how an unfused LoRA reaches the graph.
#include <algorithm>

#include "graph/build.h"
#include "ops/product_sum.h"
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

// addend + up * scale, where `up` is a product with no bias.
struct Correction {
  Value addend, up, scale;
};

std::optional<Correction> correction_at(Rewriter& rewriter, Value value) {
  const Graph& graph = rewriter.graph();
  const auto terms = operands_of(graph, value, Opcode::kAdd);
  const auto factors = terms ? operands_of(graph, (*terms)[1], Opcode::kMul) : std::nullopt;
  if (!factors || rewriter.uses((*terms)[1]) != 1) return {};
  const Correction found{(*terms)[0], private_linear(rewriter, (*factors)[0]), repeated_number(graph, (*factors)[1])};
  if (found.up == kNoValue || found.scale == kNoValue || graph[found.up].operands[Linear::kBias] != kNoValue) return {};
  const auto has_dtype = [&](Value other) { return graph.dtype(other) == graph.dtype(value); };
  if (!has_dtype(found.addend) || !has_dtype(found.up) || !has_dtype((*terms)[1])) return {};
  return found;
}

// addend + scale * a b as one kernel, if the device has one. All three are matrices.
Value product_sum(Graph& graph, const Capabilities& capabilities, Value a, Value b, Value addend, Value scale) {
  if (capabilities.has_kernel == nullptr || graph.dtype(scale) != DType::kFloat32) return kNoValue;
  const auto lifted = [&](Value x) { return build::reshape(graph, x, {1, 1, graph.shape(x)[0], graph.shape(x)[1]}); };
  const std::vector operands{lifted(a), lifted(b), lifted(addend), scale};
  std::vector<const TensorType*> types(operands.size());
  std::ranges::transform(operands, types.begin(), [&](Value operand) { return &graph.type(operand); });
  if (!capabilities.has_kernel(MatMul{}, types)) return kNoValue;
  return build::reshape(graph, graph.add(MatMul{}, operands), Shape(graph.shape(addend)));
}

// x W^T + (x A^T) B^T * s -> x (W + s B A)^T, where that is no more work. The sum is made anew on each run, so it is
// never stale, and the one product that is left can take a gate or a residual.
Value merged_into_weight(Rewriter& rewriter, const Capabilities& capabilities, const Correction& correction) {
  Graph& graph = rewriter.graph();
  const Value up = correction.up;
  const Value base = private_linear(rewriter, correction.addend);
  const Value down = private_linear(rewriter, graph[up].operands[Linear::kX]);
  if (base == kNoValue || down == kNoValue || graph[down].operands[Linear::kX] != graph[base].operands[Linear::kX] ||
      graph[down].operands[Linear::kBias] != kNoValue || graph.type(up) != graph.type(base) ||
      graph.shape(graph[up].operands[Linear::kX]) != graph.shape(down)) {
    return kNoValue;
  }
  Node merged = graph[base];
  const Value weight = merged.operands[Linear::kWeight];
  const int64_t rows = graph.shape(base)[0];
  const int64_t out = graph.shape(weight)[0];
  const int64_t in = graph.shape(weight)[1];
  if (rows * (in + out) < in * out) return kNoValue;

  const Value a = graph[down].operands[Linear::kWeight];
  const Value b = graph[up].operands[Linear::kWeight];
  Value sum = product_sum(graph, capabilities, b, a, weight, correction.scale);
  if (sum == kNoValue) {
    const Value turned = build::permute(graph, a, {1, 0});
    const Value scaled = build::apply(graph, Opcode::kMul, {turned, correction.scale}, graph.dtype(weight));
    sum = graph.add(Linear{}, {b, scaled, kNoValue, weight});
  }
  merged.operands[Linear::kWeight] = sum;
  return graph.add(merged.op, merged.operands);
}

// y + t B^T * s -> one kernel, for the few rows of a prompt.
Value added_to_result(Graph& graph, const Capabilities& capabilities, const Correction& correction) {
  if (graph[correction.addend].as<Broadcast>() != nullptr) return kNoValue;
  const Node up = graph[correction.up];
  const Value turned = build::permute(graph, up.operands[Linear::kWeight], {1, 0});
  const Value addend = build::reshape(graph, correction.addend, up.type.shape);
  return product_sum(graph, capabilities, up.operands[Linear::kX], turned, addend, correction.scale);
}

}  // namespace

void merge_low_rank(Rewriter& rewriter, const Capabilities& capabilities) {
  Graph& graph = rewriter.graph();
  for (const Value value : rewriter.order()) {
    if (rewriter.uses(value) == 0) continue;
    rewriter.visit(value);
    const std::optional<Correction> correction = correction_at(rewriter, value);
    if (!correction) continue;
    Value result = merged_into_weight(rewriter, capabilities, *correction);
    if (result == kNoValue) result = added_to_result(graph, capabilities, *correction);
    if (result != kNoValue) rewriter.replace(value, build::reshape(graph, result, Shape(graph.shape(value))));
  }
}

}  // namespace headrace::rules

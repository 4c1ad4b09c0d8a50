// Moves an elementwise op into the kernel that computes its operand, which saves one write and one read.
#include <algorithm>
#include <cmath>

#include "graph/build.h"
#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {
namespace {

Activation activation_at(const Graph& graph, Value value) {
  switch (sole_opcode(graph, value).value_or(Opcode::kConstant)) {
    case Opcode::kRelu: return Activation::kRelu;
    case Opcode::kSilu: return Activation::kSilu;
    case Opcode::kGelu: return Activation::kGelu;
    case Opcode::kGeluTanh: return Activation::kGeluTanh;
    default: return Activation::kNone;
  }
}

// Nothing has been fused after the residual, where only a Conv1d has further steps.
bool ends_at_residual(const Node& node) {
  const auto* conv = node.as<Conv1d>();
  return conv == nullptr || (conv->scale == 1 && node.operands[Conv1d::kAddend] == kNoValue);
}

// The node's op if it is a T with no activation or residual yet.
template <class T>
const T* without_epilogue(const Node& node) {
  const T* op = node.as<T>();
  if (op == nullptr || op->activation != Activation::kNone || !ends_at_residual(node)) return nullptr;
  if constexpr (requires { op->gated; }) {
    if (op->gated) return nullptr;
  }
  if constexpr (requires { T::kResidual; }) {
    if (node.operands[T::kResidual] != kNoValue) return nullptr;
  }
  return op;
}

template <class T>
Value with_activation(Graph& graph, const ViewChain& chain, Activation activation) {
  const T* op = without_epilogue<T>(graph[chain.source]);
  if (op == nullptr) return kNoValue;
  T fused = *op;
  fused.activation = activation;
  return chain.forward(graph, graph.add(fused, graph[chain.source].operands));
}

Value with_operand(Graph& graph, const ViewChain& chain, size_t position, Value operand) {
  Node node = graph[chain.source];
  node.operands[position] = operand;
  return chain.forward(graph, graph.add(node.op, node.operands));
}

// Tries `fuse(a, b)` on both orders of a commutative node's operands.
template <class Fuse>
Value on_either_side(Rewriter& rewriter, Value value, Opcode opcode, Fuse fuse) {
  if (sole_opcode(rewriter.graph(), value) != opcode) return kNoValue;
  const std::vector<Value> operands = rewriter.graph()[value].operands;
  const Value fused = fuse(operands[0], operands[1]);
  return fused != kNoValue ? fused : fuse(operands[1], operands[0]);
}

template <class T, size_t kPosition = T::kResidual>
Value fuse_residual_into(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  return on_either_side(rewriter, value, Opcode::kAdd, [&](Value product, Value residual) {
    const ViewChain chain(graph, product);
    if (graph[chain.source].as<T>() == nullptr || graph[chain.source].operands[kPosition] != kNoValue ||
        !ends_at_residual(graph[chain.source]) || graph[residual].as<Broadcast>() != nullptr ||
        !is_private(rewriter, chain)) {
      return kNoValue;
    }
    return with_operand(graph, chain, kPosition, chain.backward(graph, residual));
  });
}

// The value whose last axis has `half` as its first (0) or second (1) half.
Value halved(const Graph& graph, Value half, int64_t which) {
  const auto* slice = graph[half].as<Slice>();
  if (slice == nullptr) return kNoValue;
  const Value whole = graph[half].operands[0];
  const Shape& shape = graph.shape(whole);
  const bool matches = slice->axis + 1 == std::ssize(shape) && slice->step == 1 && 2 * slice->length == shape.back() &&
                       slice->start == which * slice->length;
  return matches ? whole : kNoValue;
}

// The sum is either in the result's 16 bits, or in float32 and then rounded to bfloat16. The scale is rounded too, and
// a float32 one may not fit float16.
Value fuse_scaled_residual(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const DType dtype = graph.dtype(value);
  if (size_bytes(dtype) != 2) return kNoValue;
  const Value wide = cast_source(graph, value);
  if (wide != kNoValue &&
      (dtype != DType::kBFloat16 || graph.dtype(wide) != DType::kFloat32 || rewriter.uses(wide) != 1))
    return kNoValue;
  const auto narrow = [&](Value x) { return wide == kNoValue ? x : before_widening(graph, x, dtype); };
  return on_either_side(rewriter, wide == kNoValue ? value : wide, Opcode::kAdd, [&](Value scaled, Value addend) {
    if (rewriter.uses(scaled) != 1) return kNoValue;
    return on_either_side(rewriter, scaled, Opcode::kMul, [&](Value factor, Value scales) {
      const Value product = wide == kNoValue ? factor : cast_source(graph, factor);
      if (product == kNoValue || graph.dtype(product) != dtype || rewriter.uses(factor) != 1) return kNoValue;
      const ViewChain chain(graph, product);
      if (without_epilogue<Linear>(graph[chain.source]) == nullptr || !is_private(rewriter, chain)) return kNoValue;
      const Value row = repeated_row(graph, chain, scales);
      const Value residual = narrow(addend);
      if (row == kNoValue || residual == kNoValue || graph[residual].as<Broadcast>() != nullptr) return kNoValue;
      Node node = graph[chain.source];
      node.operands[Linear::kResidual] = chain.backward(graph, residual);
      node.operands.push_back(build::cast(graph, row, dtype));
      return chain.forward(graph, graph.add(node.op, node.operands));
    });
  });
}

}  // namespace

// first_half(y) * activation(second_half(y)), y a product -> gated product
Value fuse_gate(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  return on_either_side(rewriter, value, Opcode::kMul, [&](Value linear_half, Value activated) {
    const Activation activation = activation_at(graph, activated);
    if (activation == Activation::kNone) return kNoValue;
    const Value gate = graph[activated].operands[0];
    const Value whole = halved(graph, linear_half, 0);
    if (whole == kNoValue || halved(graph, gate, 1) != whole) return kNoValue;
    const ViewChain chain(graph, whole);
    const auto* linear = without_epilogue<Linear>(graph[chain.source]);
    const bool only_reshaped = std::ranges::all_of(chain.views, [&](Value view) { return graph[view].as<Reshape>(); });
    if (linear == nullptr || !only_reshaped || graph.shape(chain.source).back() != graph.shape(whole).back() ||
        !is_private(rewriter, chain, 2) ||
        rewriter.uses(linear_half) + rewriter.uses(gate) + rewriter.uses(activated) != 3) {
      return kNoValue;
    }
    Linear fused = *linear;
    fused.activation = activation;
    fused.gated = true;
    const Value gated = graph.add(fused, graph[chain.source].operands);
    return build::reshape(graph, gated, Shape(graph.shape(value)));
  });
}

// activation(product, convolution or norm) -> the same with that activation
Value fuse_activation(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const Activation activation = activation_at(graph, value);
  if (activation == Activation::kNone) return kNoValue;
  const ViewChain chain(graph, graph[value].operands[0]);
  if (!is_private(rewriter, chain)) return kNoValue;
  for (const auto fuse : {&with_activation<GroupNorm>, &with_activation<LayerNorm>, &with_activation<Linear>,
                          &with_activation<Conv2d>, &with_activation<Conv1d>}) {
    if (const Value fused = fuse(graph, chain, activation); fused != kNoValue) return fused;
  }
  return kNoValue;
}

// The one epilogue that has a gradient rule.
Value fuse_group_norm_activation(Rewriter& rewriter, Value value) {
  const Graph& graph = rewriter.graph();
  const bool follows_norm = activation_at(graph, value) != Activation::kNone &&
                            graph[ViewChain(graph, graph[value].operands[0]).source].as<GroupNorm>() != nullptr;
  return follows_norm ? fuse_activation(rewriter, value) : kNoValue;
}

// conv(x) + one number for each sample and channel, such as a time embedding -> conv with a shift
Value fuse_shift(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  return on_either_side(rewriter, value, Opcode::kAdd, [&](Value image, Value addend) {
    const ViewChain chain(graph, image);
    const bool only_permuted = std::ranges::all_of(chain.views, [&](Value view) { return graph[view].as<Permute>(); });
    if (graph[addend].as<Broadcast>() == nullptr || without_epilogue<Conv2d>(graph[chain.source]) == nullptr ||
        graph[chain.source].operands[Conv2d::kShift] != kNoValue || !only_permuted || !is_private(rewriter, chain)) {
      return kNoValue;
    }
    const Value small = graph[addend].operands[0];
    if (graph.type(small).rank() != 4) return kNoValue;
    const Shape shape = graph.shape(chain.source);
    const Value shift = chain.backward(graph, small);
    if (graph.shape(shift) != Shape{shape[0], 1, 1, shape[3]}) return kNoValue;
    return with_operand(graph, chain, Conv2d::kShift, build::reshape(graph, shift, {shape[0], shape[3]}));
  });
}

// (convolution, product or a norm's gradient) + r -> the same with a residual. Convolutions go first: a residual
// block's shortcut is a product, which can then run early and let the block's input be overwritten.
Value fuse_residual(Rewriter& rewriter, Value value) {
  if (sole_opcode(rewriter.graph(), value) != Opcode::kAdd) return kNoValue;
  for (const auto fuse :
       {&fuse_residual_into<Conv2d>, &fuse_residual_into<Conv1d>, &fuse_residual_into<Conv1d, Conv1d::kAddend>,
        &fuse_residual_into<Linear>, &fuse_residual_into<GroupNormGradient>, &fuse_residual_into<LayerNormGradient>}) {
    if (const Value fused = fuse(rewriter, value); fused != kNoValue) return fused;
  }
  return kNoValue;
}

// product * row + r -> the same with a scale and a residual
void fuse_scaled_residuals(Rewriter& rewriter, const Capabilities& capabilities) {
  if (capabilities.scales_linears) rewriter.apply(fuse_scaled_residual);
}

// A 1D convolution times, or over, a constant -> the same with a scale
Value fuse_scale(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const auto scaled = [&](Value product, std::optional<float> factor) {
    if (!factor || !std::isnormal(*factor)) return kNoValue;
    const ViewChain chain(graph, product);
    const auto* conv = graph[chain.source].as<Conv1d>();
    if (conv == nullptr || conv->scale != 1 || !is_private(rewriter, chain)) return kNoValue;
    Conv1d fused = *conv;
    fused.scale = *factor;
    return chain.forward(graph, graph.add(fused, graph[chain.source].operands));
  };
  if (sole_opcode(graph, value) == Opcode::kDiv) {
    return scaled(graph[value].operands[0], 1 / constant_at(graph, graph[value].operands[1]).value_or(INFINITY));
  }
  return on_either_side(rewriter, value, Opcode::kMul,
                        [&](Value product, Value factor) { return scaled(product, constant_at(graph, factor)); });
}

}  // namespace headrace::rules

// Rewrites of a convolution and what feeds it.
#include "graph/build.h"
#include "graph/view_chain.h"
#include "passes/rules.h"

namespace headrace::rules {

// conv(pad(x)) -> conv(x) with more padding, where only height and width are padded.
Value fold_pad_into_conv(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  if (const auto* conv = graph[value].as<Conv2d>(); conv == nullptr || conv->upsample) return kNoValue;
  Node node = graph[value];
  Value source = node.operands[Conv2d::kX];
  Axes order = identity_axes(4);
  if (const auto* permute = graph[source].as<Permute>()) {
    order = permute->order;
    source = graph[source].operands[0];
  }
  const auto* pad = graph[source].as<Pad>();
  if (pad == nullptr) return kNoValue;
  const Shape before = permuted(pad->before, order);
  const Shape after = permuted(pad->after, order);
  if (before[0] + after[0] + before[3] + after[3] > 0) return kNoValue;
  auto& conv = std::get<Conv2d>(node.op);
  for (size_t i = 0; i < 2; ++i) {
    conv.pad_before[i] += before[1 + i];
    conv.pad_after[i] += after[1 + i];
  }
  node.operands[Conv2d::kX] = build::permute(graph, graph[source].operands[0], order);
  return graph.add(conv, node.operands);
}

// pad(x) -> concat(zeros, x, zeros) on each axis.
Value lower_pad(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  if (graph[value].as<Pad>() == nullptr) return kNoValue;
  const Pad pad = *graph[value].as<Pad>();
  Value x = graph[value].operands[0];
  for (int64_t axis = 0; axis < std::ssize(pad.before); ++axis) {
    const auto zeros = [&](int64_t length) {
      TensorType type = graph.type(x);
      type.shape[axis] = length;
      return build::constant(graph, 0, type);
    };
    std::vector<Value> parts{x};
    if (pad.before[axis] > 0) parts.insert(parts.begin(), zeros(pad.before[axis]));
    if (pad.after[axis] > 0) parts.push_back(zeros(pad.after[axis]));
    x = build::concat(graph, parts, axis);
  }
  return x;
}

// conv(resize 2x(x)) -> upsampling conv(x): the large image is never stored, and 5/9 of the arithmetic goes.
Value fold_upsample_into_conv(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const Node& node = graph[value];
  const auto* conv = node.as<Conv2d>();
  if (conv == nullptr || conv->upsample || !conv->can_upsample(graph.shape(node.operands[Conv2d::kWeight]))) {
    return kNoValue;
  }
  // An earlier rewrite may have left views between the two that undo each other.
  const ViewChain chain(graph, node.operands[Conv2d::kX]);
  const Node& source = graph[chain.source];
  const auto* resize = source.as<ResizeNearest>();
  if (resize == nullptr || !chain.changes_nothing(graph)) return kNoValue;
  for (size_t i = 0; i < 2; ++i) {
    if (resize->step[i] != 0.5F || resize->size[i] != 2 * graph.shape(source.operands[0])[1 + i]) return kNoValue;
  }
  Conv2d folded = *conv;
  folded.upsample = true;
  std::vector<Value> operands = node.operands;
  operands[Conv2d::kX] = source.operands[0];
  return graph.add(folded, operands);
}

// On channels-last images a 1x1 convolution is a product over pixels.
Value pointwise_conv_to_linear(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  if (graph[value].as<Conv2d>() == nullptr) return kNoValue;
  const Node node = graph[value];
  const auto& conv = std::get<Conv2d>(node.op);
  const Shape weight = graph.shape(node.operands[Conv2d::kWeight]);
  if (weight[2] * weight[3] != 1 || conv.stride != Size2d{1, 1} || conv.pad_before != Size2d{0, 0} ||
      conv.pad_after != Size2d{0, 0} || conv.groups != 1 || node.operands[Conv2d::kShift] != kNoValue) {
    return kNoValue;
  }
  const int64_t pixels = node.type.elements() / weight[0];
  const Value residual = node.operands[Conv2d::kResidual];
  const Value product = graph.add(
      Linear{.activation = conv.activation, .allow_tf32 = conv.allow_tf32},
      {build::reshape(graph, node.operands[Conv2d::kX], {pixels, weight[1]}),
       build::reshape(graph, node.operands[Conv2d::kWeight], {weight[0], weight[1]}), node.operands[Conv2d::kBias],
       residual == kNoValue ? kNoValue : build::reshape(graph, residual, {pixels, weight[0]})});
  return build::reshape(graph, product, node.type.shape);
}

}  // namespace headrace::rules

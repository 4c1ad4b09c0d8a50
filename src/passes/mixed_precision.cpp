// Rewrites of the casts that autocast puts around float32 weights, and that models put around their norms.
#include <algorithm>
#include <map>

#include "graph/build.h"
#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {
namespace {

// Biases and the factors of a LoRA. A larger cast is worth a launch of its own.
constexpr int64_t kLargestGroupedCast = 32 << 10;

bool is_16_bit(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

// The float32 operand of a cast to 16 bits.
Value narrowed(const Graph& graph, Value value) {
  const Value wide = cast_source(graph, value);
  return wide != kNoValue && graph.dtype(wide) == DType::kFloat32 && is_16_bit(graph.dtype(value)) ? wide : kNoValue;
}

}  // namespace

// narrow(widen(x)) -> x
Value drop_round_trip(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const Value wide = narrowed(graph, value);
  return wide == kNoValue ? kNoValue : before_widening(graph, wide, graph.dtype(value));
}

// narrow(norm(widen(x), weight, bias)) -> norm(x, weight, bias). The kernel works in float32 anyway, and no float32
// activation is written or kept. Float32 weights stay so: rounding them would add a tenth to the gradients' error.
Value narrow_norm(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const Value wide = narrowed(graph, value);
  if (wide == kNoValue) return kNoValue;
  const DType dtype = graph.dtype(value);
  const ViewChain chain(graph, wide);
  Node node = graph[chain.source];
  if ((node.as<GroupNorm>() == nullptr && node.as<LayerNorm>() == nullptr) || !is_private(rewriter, chain)) {
    return kNoValue;
  }
  std::vector<Value> narrow = node.operands;
  bool are_all_narrow = true;
  for (Value& operand : narrow) {
    if (operand == kNoValue) continue;
    operand = before_widening(graph, operand, dtype);
    are_all_narrow &= operand != kNoValue;
  }
  if (narrow[0] == kNoValue) return kNoValue;
  node.operands[0] = narrow[0];
  return chain.forward(graph, graph.add(node.op, are_all_narrow ? narrow : node.operands));
}

// The same at inference, for the float32 norm and modulation of a 16-bit transformer.
void narrow_layer_norms(Rewriter& rewriter, const Capabilities& capabilities) {
  if (capabilities.has_kernel == nullptr) return;
  Graph& graph = rewriter.graph();
  for (const Value value : rewriter.order()) {
    if (rewriter.uses(value) == 0) continue;
    rewriter.visit(value);
    const Value result = narrow_norm(rewriter, value);
    if (result == kNoValue) continue;
    const Node& norm = graph[ViewChain(graph, result).source];
    if (has_kernel(graph, norm.op, norm.operands, capabilities)) rewriter.replace(value, result);
  }
}

// conv(x, narrow(weight)) -> conv(x, packed weight): one pass casts it and turns it channels-last.
void pack_conv_weights(Rewriter& rewriter, const Capabilities& capabilities) {
  Graph& graph = rewriter.graph();
  for (const Value value : rewriter.order()) {
    if (graph[value].as<Conv2d>() == nullptr) continue;
    Node node = rewriter.visit(value);
    const Value wide = narrowed(graph, node.operands[Conv2d::kWeight]);
    const PackWeight pack{.dtype = node.type.dtype};
    if (wide == kNoValue || !has_kernel(graph, pack, {wide}, capabilities)) continue;
    node.operands[Conv2d::kWeight] = build::permute(graph, graph.add(pack, {wide}), {0, 3, 1, 2});
    rewriter.replace(value, graph.add(node.op, node.operands));
  }
}

// The casts of small weights, of which a UNet has hundreds, become a few launches.
void group_casts(Rewriter& rewriter, const Capabilities& capabilities) {
  Graph& graph = rewriter.graph();
  std::map<DType, std::vector<Value>> casts;
  for (const Value value : rewriter.order()) {
    const Value wide = narrowed(graph, value);
    const Input* input = wide == kNoValue ? nullptr : graph[wide].as<Input>();
    const int64_t length = graph.type(value).elements();
    if (input != nullptr && input->stable && input->layout.strides == row_major_strides(input->layout.shape) &&
        length <= kLargestGroupedCast && length % GroupedCast::kLengthMultiple == 0) {
      casts[graph.dtype(value)].push_back(value);
    }
  }
  for (const auto& [dtype, values] : casts) {
    for (size_t first = 0; first + 1 < values.size(); first += GroupedCast::kMaxParts) {
      const std::span group = std::span(values).subspan(first, std::min(GroupedCast::kMaxParts, values.size() - first));
      std::vector<Value> parts;
      for (const Value cast : group) {
        parts.push_back(build::reshape(graph, graph[cast].operands[0], {graph.type(cast).elements()}));
      }
      if (!has_kernel(graph, GroupedCast{.dtype = dtype}, parts, capabilities)) continue;
      const Value all = graph.add(GroupedCast{.dtype = dtype}, parts);
      int64_t start = 0;
      for (const Value cast : group) {
        const TensorType type = graph.type(cast);
        rewriter.replace(cast, build::reshape(graph, build::slice(graph, all, 0, start, type.elements()), type.shape));
        start += type.elements();
      }
    }
  }
}

}  // namespace headrace::rules

// The rules of fuse(). Ranks are not known yet, so each fused op in operators/ accepts all that its pattern would.
#include <cmath>
#include <numbers>

#include "onnx/matcher.h"
#include "onnx/prepare.h"

namespace headrace::onnx {
namespace {

using Fused = std::optional<NetworkNode>;

constexpr std::string_view kLinear = "headrace.Linear";
constexpr std::string_view kNormalize = "headrace.Normalize";

bool is(const NetworkNode& node, std::string_view op) { return node.op->name == op; }

// Tries match(a, b) on both orders of a node's two inputs.
template <class Match>
Fused on_either_side(const NetworkNode& node, const Match& match) {
  if (node.input(0) == kNoSlot || node.input(1) == kNoSlot) return {};
  Fused fused = match(node.inputs[0], node.inputs[1]);
  return fused ? fused : match(node.inputs[1], node.inputs[0]);
}

bool fits_as_bias(const Tensor& bias, const Tensor& weight) {
  return bias && bias.dtype() == weight.dtype() && bias.shape() == Dims{weight.size(0)};
}

// MatMul or Gemm with a constant matrix -> Linear
Fused linear(Matcher& match, const NetworkNode& node) {
  const bool is_gemm = is(node, "Gemm");
  const Tensor matrix = is_gemm || is(node, "MatMul") ? match.constant(node.input(1)) : Tensor();
  if (!matrix || matrix.rank() != 2 || matrix.elements() == 0 || !is_compute_float(matrix.dtype())) return {};
  const Tensor weight = node.integer("transB", 0) != 0 ? matrix : matrix.permuted({1, 0});
  if (!is_gemm) return make_node(kLinear, {node.inputs[0], match.add_constant(weight), kNoSlot});
  if (node.integer("transA", 0) != 0 || node.real("alpha", 1) != 1 || node.real("beta", 1) != 1 ||
      (node.input(2) != kNoSlot && !fits_as_bias(match.constant(node.input(2)), weight))) {
    return {};
  }
  return make_node(kLinear, {node.inputs[0], match.add_constant(weight), node.input(2)}, {{"rank", {2}}});
}

// Linear + a constant row -> Linear with a bias
Fused linear_bias(Matcher& match, const NetworkNode& node) {
  if (!is(node, "Add")) return {};
  return on_either_side(node, [&](Slot product, Slot bias) -> Fused {
    const NetworkNode* layer = match.own_producer(product, kLinear);
    if (layer == nullptr || layer->inputs[2] != kNoSlot ||
        !fits_as_bias(match.constant(bias), match.constant(layer->inputs[1]))) {
      return {};
    }
    return make_node(kLinear, {layer->inputs[0], layer->inputs[1], bias}, layer->attributes);
  });
}

// The biased Linear of a matrix that an Unsqueeze gives a last axis: how a style becomes a scale for each channel.
const NetworkNode* style_layer(const Matcher& match, const NetworkNode* unsqueeze) {
  if (unsqueeze == nullptr || match.integers(unsqueeze->input(1)) != Dims{2}) return nullptr;
  const NetworkNode* layer = match.own_producer(unsqueeze->input(0), kLinear);
  return layer != nullptr && layer->integer("rank", 0) == 2 && layer->inputs[2] != kNoSlot ? layer : nullptr;
}

NetworkNode restyled(Matcher& match, const NetworkNode& unsqueeze, NetworkNode layer, Tensor weight, Tensor bias) {
  layer.inputs = {layer.inputs[0], match.add_constant(std::move(weight)), match.add_constant(std::move(bias))};
  return make_node("Unsqueeze", {match.add(std::move(layer)), unsqueeze.inputs[1]});
}

// Some channels of a style -> a style of those rows of the weight
Fused style_part(Matcher& match, const NetworkNode& node) {
  const NetworkNode* unsqueeze = is(node, "Slice") ? match.producer(node.input(0), "Unsqueeze") : nullptr;
  const NetworkNode* layer = style_layer(match, unsqueeze);
  const Dims starts = match.integers(node.input(1)).value_or(Dims{});
  const Dims ends = match.integers(node.input(2)).value_or(Dims{});
  if (layer == nullptr || starts.size() != 1 || ends.size() != 1 || match.integers(node.input(3)) != Dims{1} ||
      (node.input(4) != kNoSlot && match.integers(node.input(4)) != Dims{1})) {
    return {};
  }
  const Tensor weight = match.constant(layer->inputs[1]);
  const int64_t end = std::min(ends[0], weight.size(0));
  if (starts[0] < 0 || end <= starts[0]) return {};
  return restyled(match, *unsqueeze, *layer, weight.slice(0, starts[0], end - starts[0]),
                  match.constant(layer->inputs[2]).slice(0, starts[0], end - starts[0]));
}

// A style + 1 -> a style with that in its bias
Fused style_gain(Matcher& match, const NetworkNode& node) {
  if (!is(node, "Add")) return {};
  return on_either_side(node, [&](Slot style, Slot one) -> Fused {
    const NetworkNode* unsqueeze = match.own_producer(style, "Unsqueeze");
    const NetworkNode* layer = style_layer(match, unsqueeze);
    if (layer == nullptr || !match.is_number(one, 1)) return {};
    const std::array terms{match.constant(layer->inputs[2]), match.constant(one)};
    if (terms[0].dtype() != DType::kFloat32) return {};  // In 16 bits the sum would lose most of the bias.
    return restyled(match, *unsqueeze, *layer, match.constant(layer->inputs[1]),
                    host::apply(Opcode::kAdd, terms, terms[0].shape(), DType::kFloat32));
  });
}

// The one axis that a ReduceMean averages and keeps.
std::optional<int64_t> averaged_axis(const Matcher& match, const NetworkNode* mean) {
  if (mean == nullptr || mean->integer("keepdims", 1) == 0) return {};
  const Dims axes =
      mean->input(1) == kNoSlot ? mean->integers("axes") : match.integers(mean->input(1)).value_or(Dims{});
  return axes.size() == 1 ? std::optional(axes[0]) : std::nullopt;
}

bool is_square_of(const Matcher& match, Slot square, Slot x) {
  const NetworkNode* product = match.producer(square, "Mul");
  return match.beside_number(square, "Pow", 2) == x || (product != nullptr && product->inputs == std::vector{x, x});
}

// d / sqrt(mean(d * d) + epsilon), with d = x - mean(x) -> Normalize
Fused normalize(Matcher& match, const NetworkNode& node) {
  const NetworkNode* centred = is(node, "Div") ? match.producer(node.input(0), "Sub") : nullptr;
  const NetworkNode* root = match.producer(node.input(1), "Sqrt");
  if (centred == nullptr || root == nullptr) return {};
  const NetworkNode* mean = match.producer(centred->input(1), "ReduceMean");
  const NetworkNode* sum = match.producer(root->input(0), "Add");
  const std::optional<int64_t> axis = averaged_axis(match, mean);
  if (!axis || mean->input(0) != centred->input(0) || sum == nullptr) return {};
  return on_either_side(*sum, [&](Slot squares, Slot small) -> Fused {
    const NetworkNode* variance = match.producer(squares, "ReduceMean");
    const Tensor epsilon = match.constant(small);
    if (averaged_axis(match, variance) != axis || !is_square_of(match, variance->input(0), node.inputs[0]) ||
        !epsilon || epsilon.rank() != 0 || !is_compute_float(epsilon.dtype())) {
      return {};
    }
    return make_node(kNormalize, {centred->inputs[0], kNoSlot, kNoSlot},
                     {{"axis", {*axis}}, {"epsilon", {}, {static_cast<float>(host::number(epsilon))}}});
  });
}

// Normalize * scale + shift -> Normalize with those
Fused normalize_affine(Matcher& match, const NetworkNode& node) {
  if (!is(node, "Mul") && !is(node, "Add")) return {};
  const size_t position = is(node, "Mul") ? 1 : 2;
  return on_either_side(node, [&](Slot normalized, Slot factor) -> Fused {
    // Two branches may style the same norm. Each then has its own, which its convolution takes in.
    const NetworkNode* norm = match.own_producer(normalized, kNormalize, is(node, "Mul") ? 2 : 1);
    if (norm == nullptr || norm->inputs[position] != kNoSlot || norm->inputs[2] != kNoSlot) return {};
    NetworkNode fused = *norm;
    fused.inputs[position] = factor;
    return fused;
  });
}

// How 2 * gelu(x) / x is written in a slot: "none" with erf, "tanh" with that, or not at all.
std::string_view gelu_form(const Matcher& match, Slot gate, Slot x) {
  constexpr double kRoot2 = std::numbers::sqrt2;
  const Slot curve = match.beside_number(gate, "Add", 1);
  if (const NetworkNode* erf = match.producer(curve, "Erf")) {
    const Slot scaled = erf->input(0);
    return match.beside_number(scaled, "Div", kRoot2) == x || match.beside_number(scaled, "Mul", 1 / kRoot2) == x
               ? "none"
               : "";
  }
  const NetworkNode* tanh = match.producer(curve, "Tanh");
  if (tanh == nullptr) return "";
  const NetworkNode* sum =
      match.producer(match.beside_number(tanh->input(0), "Mul", kRoot2 * std::numbers::inv_sqrtpi), "Add");
  const bool matches = sum != nullptr && sum->input(0) == x &&
                       match.beside_number(match.beside_number(sum->input(1), "Mul", 0.044715), "Pow", 3) == x;
  return matches ? "tanh" : "";
}

// x * 0.5 * (1 + erf(x / sqrt(2))) in any order, or its approximation -> Gelu
Fused gelu(Matcher& match, const NetworkNode& node) {
  if (!is(node, "Mul")) return {};
  return on_either_side(node, [&](Slot inner, Slot outer) -> Fused {
    const NetworkNode* product = match.producer(inner, "Mul");
    if (product == nullptr || product->input(0) == kNoSlot || product->input(1) == kNoSlot) return {};
    std::array factors{product->inputs[0], product->inputs[1], outer};
    std::sort(factors.begin(), factors.end());
    do {
      const std::string_view form = match.is_number(factors[0], 0.5) ? gelu_form(match, factors[1], factors[2]) : "";
      if (!form.empty()) return make_node("Gelu", {factors[2]}, {{"approximate", {}, {}, {std::string(form)}}});
    } while (std::next_permutation(factors.begin(), factors.end()));
    return {};
  });
}

// softmax((q * a) (k * b) / c + mask) v, each of a, b, c and the mask optional -> Attention
Fused attention(Matcher& match, const NetworkNode& node) {
  const NetworkNode* softmax = is(node, "MatMul") ? match.own_producer(node.input(0), "Softmax") : nullptr;
  if (softmax == nullptr || softmax->integer("axis", -1) != -1) return {};
  // Steps back over op(x, y) to x, and returns y.
  const auto peel = [&](Slot& slot, std::string_view op) {
    const NetworkNode* producer = match.own_producer(slot, op);
    if (producer == nullptr || producer->input(1) == kNoSlot) return kNoSlot;
    slot = producer->inputs[0];
    return producer->inputs[1];
  };
  Slot query = softmax->input(0);
  const Slot mask = peel(query, "Add");
  const Slot divisor = peel(query, "Div");
  Slot key = peel(query, "MatMul");
  if (key == kNoSlot) return {};
  const Slot query_scale = peel(query, "Mul");
  const Slot key_scale = peel(key, "Mul");
  return make_node("headrace.Attention", {query, key, node.input(1), query_scale, key_scale, divisor, mask});
}

bool is_part_of_spectrum(const Matcher& match, Slot slot) {
  constexpr int kMostViews = 8;
  for (int step = 0; step < kMostViews; ++step) {
    for (const std::string_view view : {"Gather", "Reshape", "Slice", "Squeeze", "Transpose"}) {
      if (const NetworkNode* node = match.producer(slot, view)) slot = node->input(0);
    }
  }
  return match.producer(slot, "STFT") != nullptr;
}

// where(x < 0, where(y > 0, a + pi, a - pi), a), with a = atan(y / x) and y from an STFT -> Angle
Fused angle(Matcher& match, const NetworkNode& node) {
  if (!is(node, "Where")) return {};
  const Slot half = node.input(2);
  const NetworkNode* atan = match.producer(half, "Atan");
  const NetworkNode* turned = match.producer(node.input(1), "Where");
  const NetworkNode* slope = atan == nullptr ? nullptr : match.producer(atan->input(0), "Div");
  if (slope == nullptr || turned == nullptr || match.beside_number(node.input(0), "Less", 0) != slope->input(1) ||
      match.beside_number(turned->input(0), "Greater", 0) != slope->input(0) ||
      match.beside_number(turned->input(1), "Add", std::numbers::pi) != half ||
      match.beside_number(turned->input(2), "Sub", std::numbers::pi) != half ||
      !is_part_of_spectrum(match, slope->input(0))) {
    return {};
  }
  return make_node("headrace.Angle", slope->inputs);
}

constexpr Matcher::Rule kRules[] = {linear,           linear_bias, style_part, style_gain, normalize,
                                    normalize_affine, gelu,        attention,  angle};

}  // namespace

void fuse(Network& network) { Matcher(network).rewrite(kRules); }

}  // namespace headrace::onnx

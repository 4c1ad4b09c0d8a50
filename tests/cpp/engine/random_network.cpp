#include "engine/random_network.h"

#include <cmath>

namespace headrace::testing {
namespace {

// These keep the float64 reference to a fraction of a second.
constexpr int64_t kLongestSide = 72, kMostPixels = 1600, kMostTokens = 400, kMostChannels = 48;

}  // namespace

RandomNetwork::RandomNetwork(uint32_t seed) : random_(seed) {
  const int64_t batch = between(1, 3), channels = some_channels(), height = between(1, kLongestSide);
  const int64_t width = between(1, std::min(kLongestSide, kMostPixels / batch / height));
  values_ = {chance(2) ? input({batch, channels, height, width})
                       : build::move_axis(graph, input({batch, height, width, channels}), 3, 1)};
  for (int64_t layers = between(3, 10); layers > 0; --layers) values_.push_back(layer(values_.back()));
  for (const Value value : {values_.back(), some_earlier()}) {
    graph.add_output(value, dense_strides(graph.shape(value), chance(2) ? Axes{0, 1, 2, 3} : Axes{0, 2, 3, 1}));
    if (chance(2)) break;
  }
}

// Whole vectors get other kernels than ragged ones.
int64_t RandomNetwork::some_channels() { return chance(2) ? 8 * between(1, 4) : between(1, 24); }

Value RandomNetwork::filter(const Shape& shape) {
  const TensorType type{DType::kFloat32, shape};
  const int64_t depth = type.elements() / shape[0];
  return add_input(as_weight(random_normal(type, inputs.size(), 0, 1 / std::sqrt(static_cast<double>(depth)))));
}

Value RandomNetwork::layer(Value x) {
  const Shape shape = graph.shape(x);
  const int64_t pixels = shape[0] * shape[2] * shape[3];
  switch (between(0, 11)) {
    case 0: return oddly_convolved(x);
    case 1: return activated(normalised(x));
    case 2:
      return 4 * pixels > kMostPixels ? pooled(x) : convolved(resized(x, 2 * shape[2], 2 * shape[3]), shape[1], 3);
    case 3: {
      const int64_t height = between(1, shape[2] + 3);
      return resized(x, height, between(1, shape[3] + 3));
    }
    case 4: return pooled(x);
    case 5: return joined(x);
    case 6:
    case 7: return residual_block(x);
    case 8: return transformer_block(x);
    case 9: return build::permute(graph, x, {0, 1, 3, 2});
    case 10: {
      const int64_t axis = between(1, 3), start = between(0, shape[axis] / 4), step = between(1, 2);
      return build::slice(graph, x, axis, start, ceil_div(shape[axis] - start, step), step);
    }
    default: {
      const Value means = build::reduce(graph, x, {2, 3}, Reduce::Kind::kMean);
      const Value gate = apply(Opcode::kSigmoid, {projected(means, shape[1])});
      return apply(Opcode::kMul, {x, build::reshape(graph, gate, {shape[0], shape[1], 1, 1})});
    }
  }
}

Value RandomNetwork::activated(Value x) {
  constexpr std::array kOpcodes{Opcode::kSilu, Opcode::kGelu, Opcode::kGeluTanh, Opcode::kRelu, Opcode::kTanh};
  return apply(kOpcodes[between(0, kOpcodes.size() - 1)], {x});
}

Value RandomNetwork::projected(Value tokens, int64_t width) {
  const Value matrix = filter({width, graph.shape(tokens).back()});
  return build::linear(graph, tokens, matrix, maybe_vector(width), false);
}

Value RandomNetwork::convolved(Value x, int64_t channels, int64_t taps) {
  const Size2d pad{taps / 2, taps / 2};
  const Value weights = filter({channels, graph.shape(x)[1], taps, taps});
  return build::conv2d(graph, x, weights, maybe_vector(channels), {.pad_before = pad, .pad_after = pad});
}

Value RandomNetwork::oddly_convolved(Value x) {
  const Shape shape = graph.shape(x);
  Conv2d op{.groups = chance(4) ? shape[1] : 1};
  Size2d taps{};
  for (const size_t axis : {0, 1}) {
    taps[axis] = between(1, 4);
    op.stride[axis] = between(1, 2);
    op.dilation[axis] = between(1, 2);
    op.pad_before[axis] = between(0, 2);
    const int64_t reach = (taps[axis] - 1) * op.dilation[axis] + 1;
    op.pad_after[axis] = std::max(between(0, 2), reach - shape[2 + axis] - op.pad_before[axis]);
  }
  const int64_t channels = op.groups > 1 ? op.groups : some_channels();
  const Value weights = filter({channels, shape[1] / op.groups, taps[0], taps[1]});
  return build::conv2d(graph, x, weights, maybe_vector(channels), op);
}

// With a large epsilon, since a group may be nearly constant, and dividing by its deviation would magnify rounding.
Value RandomNetwork::normalised(Value x) {
  const int64_t channels = graph.shape(x)[1];
  int64_t groups = between(1, 8);
  while (channels % groups != 0) --groups;
  const Value scale = maybe_vector(channels);
  return build::group_norm(graph, x, scale, maybe_vector(channels), {.groups = groups, .epsilon = 0.01F});
}

Value RandomNetwork::resized(Value x, int64_t height, int64_t width) {
  const Shape shape = graph.shape(x);
  const auto step = [](int64_t from, int64_t to) { return static_cast<float>(from) / static_cast<float>(to); };
  return build::image_op(
      graph, x, ResizeNearest{.size = {height, width}, .step = {step(shape[2], height), step(shape[3], width)}});
}

Value RandomNetwork::pooled(Value x) {
  const int64_t stride = between(1, 2);
  const Pool2d::Kind kind = chance(2) ? Pool2d::Kind::kMax : Pool2d::Kind::kMean;
  return build::image_op(graph, x, Pool2d{.kind = kind, .window = {3, 3}, .stride = {stride, stride}, .pad = {1, 1}});
}

// A skip connection, which keeps a value alive across others.
Value RandomNetwork::joined(Value x) {
  const Shape shape = graph.shape(x);
  Value other = some_earlier();
  if (graph.shape(other)[2] != shape[2] || graph.shape(other)[3] != shape[3])
    other = resized(other, shape[2], shape[3]);
  const Value both = build::concat(graph, {x, other}, 1);
  return graph.shape(both)[1] > kMostChannels ? convolved(both, some_channels(), 1) : both;
}

Value RandomNetwork::residual_block(Value x) {
  const Shape shape = graph.shape(x);
  const int64_t channels = chance(2) ? shape[1] : some_channels();
  Value y = convolved(activated(normalised(x)), channels, 3);
  if (chance(2)) y = add(y, input({shape[0], channels, 1, 1}));
  y = convolved(activated(normalised(y)), channels, 3);
  return add(channels == shape[1] ? x : convolved(x, channels, 1), y);
}

Value RandomNetwork::attended(Value tokens) {
  const Shape shape = graph.shape(tokens);
  const int64_t heads = between(1, 3), head_size = some_channels();
  const bool crosses = shape[1] > kMostTokens || chance(2);
  const Value context = crosses ? input({shape[0], between(1, 77), some_channels()}) : tokens;
  const auto in_heads = [&](Value from) {
    const Value flat = projected(from, heads * head_size);
    const Value parts = build::reshape(graph, flat, {shape[0], graph.shape(from)[1], heads, head_size});
    return build::permute(graph, parts, {0, 2, 1, 3});
  };
  const Value query = in_heads(tokens), key = in_heads(context), value = in_heads(context);
  const Value mask = chance(3) ? input({shape[1], graph.shape(context)[1]}) : kNoValue;
  const Attention op{.scale = 1 / std::sqrt(static_cast<float>(head_size)),
                     .causal = mask == kNoValue && !crosses && chance(3)};
  const Value mixed = build::permute(graph, build::attention(graph, query, key, value, mask, op), {0, 2, 1, 3});
  return projected(build::reshape(graph, mixed, {shape[0], shape[1], heads * head_size}), shape[2]);
}

Value RandomNetwork::fed_forward(Value tokens) {
  const int64_t width = graph.shape(tokens)[2], inner = 2 * some_channels();
  const Value wide = projected(tokens, 2 * inner);
  if (chance(2)) return projected(activated(wide), width);
  const Value gate = apply(Opcode::kGelu, {build::slice(graph, wide, 2, inner, inner)});
  return projected(apply(Opcode::kMul, {build::slice(graph, wide, 2, 0, inner), gate}), width);
}

Value RandomNetwork::transformer_block(Value x) {
  const Shape shape = graph.shape(x);
  const auto normal = [&](Value tokens) {
    const Value scale = maybe_vector(shape[1]), shift = maybe_vector(shape[1]);
    return build::layer_norm(graph, tokens, scale, shift, 1, {.epsilon = 0.01F, .centered = !chance(3)});
  };
  Value tokens = build::reshape(graph, build::move_axis(graph, x, 1, 3), {shape[0], shape[2] * shape[3], shape[1]});
  tokens = add(attended(normal(tokens)), tokens);
  tokens = add(fed_forward(normal(tokens)), tokens);
  return build::move_axis(graph, build::reshape(graph, tokens, {shape[0], shape[2], shape[3], shape[1]}), 3, 1);
}

}  // namespace headrace::testing

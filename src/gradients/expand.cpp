#include "gradients/expand.h"

#include <algorithm>
#include <limits>

#include "gradients/slopes.h"
#include "graph/build.h"
#include "graph/layers.h"

namespace headrace::gradients {
namespace {

using build::Term;
using Operands = std::vector<Value>;

constexpr DType kWide = DType::kFloat32;
// The scores that one block of an attention's queries may have.
constexpr int64_t kMostScores = int64_t{1} << 22;

// The reduced axes stay, with a size of 1.
Value reduced(Graph& graph, Value x, const Axes& axes, Reduce::Kind kind) {
  Shape shape = graph.shape(x);
  for (const int64_t axis : axes) shape[axis] = 1;
  return build::reshape(graph, build::reduce(graph, x, axes, kind), shape);
}

Value sum(Graph& graph, Value x, const Axes& axes) { return reduced(graph, x, axes, Reduce::Kind::kSum); }
Value mean(Graph& graph, Value x, const Axes& axes) { return reduced(graph, x, axes, Reduce::Kind::kMean); }

Value reshaped(Graph& graph, Value x, const Shape& shape) {
  return x == kNoValue ? x : build::reshape(graph, x, shape);
}

// An operand that is left out counts as 1 here, and as 0 in `plus`.
Value times(Graph& graph, Value a, Value b) {
  return b == kNoValue ? build::cast(graph, a, kWide) : build::apply(graph, Opcode::kMul, {a, b}, kWide);
}

Value plus(Graph& graph, Value a, Value b) {
  return b == kNoValue ? a : build::apply(graph, Opcode::kAdd, {a, b}, kWide);
}

Value expanded(Graph& /*graph*/, const Detach& /*op*/, const Operands& operands) { return operands[0]; }

Value expanded(Graph& graph, const PackWeight& op, const Operands& operands) {
  const Value weight = build::cast(graph, operands[0], op.dtype);
  if (!op.transposed) return build::permute(graph, weight, {0, 2, 3, 1});
  const Shape shape = graph.shape(weight);
  const Value taps = build::reshape(graph, weight, {shape[0], shape[1], shape[2] * shape[3]});
  return build::reshape(graph, reversed(graph, build::permute(graph, taps, {1, 2, 0}), 1),
                        {shape[1], shape[2], shape[3], shape[0]});
}

Value expanded(Graph& graph, const GroupedCast& op, const Operands& operands) {
  Operands parts;
  for (const Value part : operands) parts.push_back(build::cast(graph, part, op.dtype));
  return build::concat(graph, parts, 0);
}

Value expanded(Graph& graph, const WeightGradient& op, const Operands& operands) {
  Value x = operands[WeightGradient::kX];
  const Shape in = graph.shape(x);
  const Shape out = graph.shape(operands[WeightGradient::kDy]);
  Pad pad{.before = Shape(4, 0), .after = Shape(4, 0)};
  for (size_t i = 0; i < 2; ++i) {
    const int64_t reach = (out[1 + i] - 1) * op.stride[i] + (op.taps[i] - 1) * op.dilation[i] + 1;
    pad.before[1 + i] = op.pad_before[i];
    pad.after[1 + i] = std::max<int64_t>(reach - op.pad_before[i] - in[1 + i], 0);
  }
  if (pad.before != Shape(4, 0) || pad.after != Shape(4, 0)) x = graph.add(pad, {x});
  const int64_t pixels = out[0] * out[1] * out[2];
  const Value dy =
      build::permute(graph, build::reshape(graph, operands[WeightGradient::kDy], {pixels, out[3]}), {1, 0});
  Operands taps;
  for (int64_t tap = 0; tap < op.taps[0] * op.taps[1]; ++tap) {
    const Value lines = build::slice(graph, x, 1, tap / op.taps[1] * op.dilation[0], out[1], op.stride[0]);
    const Value window = build::slice(graph, lines, 2, tap % op.taps[1] * op.dilation[1], out[2], op.stride[1]);
    const Value product = build::matmul(graph, dy, build::reshape(graph, window, {pixels, in[3]}), op.allow_tf32);
    taps.push_back(build::reshape(graph, product, {out[3], in[3], 1}));
  }
  const Value weight = build::reshape(graph, build::concat(graph, taps, 2), {out[3], in[3] * std::ssize(taps)});
  return build::cast(graph, weight, op.dtype);
}

Value expanded(Graph& graph, const ColumnSums& op, const Operands& operands) {
  return build::cast(graph, build::reduce(graph, operands[0], {1}, Reduce::Kind::kSum), op.dtype);
}

// What both steps of a group norm's gradient start from, in the shape [batch, positions, groups, channels of a group].
struct Grouped {
  Shape shape;
  Value weight = kNoValue, inverse_deviation = kNoValue, normalised = kNoValue, dz = kNoValue;

  template <class Step>
  Grouped(Graph& graph, const Step& op, const Operands& operands) : shape(graph.shape(operands[Step::kX])) {
    shape = {shape[0], shape[1], op.groups, shape[2] / op.groups};
    const auto moment = [&](int64_t which) { return build::slice(graph, operands[Step::kMoments], 3, which, 1); };
    inverse_deviation = build::formula(
        graph, kWide, [&](Term variance) { return call(Opcode::kRsqrt, variance + op.epsilon); },
        moment(GroupMoments::kVariance));
    normalised = build::formula(
        graph, kWide, [](Term x, Term centre, Term factor) { return (x - centre) * factor; },
        build::reshape(graph, operands[Step::kX], shape), moment(GroupMoments::kMean), inverse_deviation);
    weight = reshaped(graph, operands[Step::kWeight], {shape[2], shape[3]});
    const Value bias = reshaped(graph, operands[Step::kBias], {shape[2], shape[3]});
    dz = build::formula(
        graph, kWide, [&](Term dy, Term z) { return through(op.activation, dy, z); },
        build::reshape(graph, operands[Step::kDy], shape), plus(graph, times(graph, normalised, weight), bias));
  }
};

Value expanded(Graph& graph, const GroupNormSums& op, const Operands& operands) {
  const Grouped it(graph, op, operands);
  const Value sums =
      build::concat(graph, {sum(graph, it.dz, {1}), sum(graph, times(graph, it.dz, it.normalised), {1})}, 1);
  return build::reshape(graph, sums, {it.shape[0], 2, it.shape[2] * it.shape[3]});
}

// From the gradient of the normalised x, and the means of that gradient and of its product with the normalised x.
Value before_normalising(Graph& graph, Value dn, Value mean_dn, Value normalised, Value mean_product, Value factor) {
  return build::formula(
      graph, kWide,
      [&](Term d, Term mean_d, Term n, Term mean_dn_n, Term f) {
        return ((mean_dn == kNoValue ? d : d - mean_d) - n * mean_dn_n) * f;
      },
      dn, mean_dn, normalised, mean_product, factor);
}

Value expanded(Graph& graph, const GroupNormGradient& op, const Operands& operands) {
  const Grouped it(graph, op, operands);
  const TensorType type = graph.type(operands[GroupNormGradient::kX]);
  const Value sums =
      build::reshape(graph, operands[GroupNormGradient::kSums], {it.shape[0], 2, it.shape[2], it.shape[3]});
  const Value means = build::formula(
      graph, kWide, [&](Term total) { return total / number(total, static_cast<float>(it.shape[1])); },
      mean(graph, times(graph, sums, it.weight), {3}));
  const Value dx = before_normalising(graph, times(graph, it.dz, it.weight), build::slice(graph, means, 1, 0, 1),
                                      it.normalised, build::slice(graph, means, 1, 1, 1), it.inverse_deviation);
  const Value total = plus(graph, dx, reshaped(graph, operands[GroupNormGradient::kResidual], it.shape));
  return build::reshape(graph, build::cast(graph, total, type.dtype), type.shape);
}

struct NormalisedRows {
  Value inverse_deviation = kNoValue, normalised = kNoValue;

  NormalisedRows(Graph& graph, Value x, float epsilon, bool centered) {
    x = build::cast(graph, x, kWide);
    if (centered) x = build::apply(graph, Opcode::kSub, {x, mean(graph, x, {1})}, kWide);
    inverse_deviation = build::formula(
        graph, kWide, [&](Term variance) { return call(Opcode::kRsqrt, variance + epsilon); },
        mean(graph, times(graph, x, x), {1}));
    normalised = times(graph, x, inverse_deviation);
  }
};

Value expanded(Graph& graph, const LayerNormSums& op, const Operands& operands) {
  const NormalisedRows it(graph, operands[LayerNormSums::kX], op.epsilon, op.centered);
  const Shape shape = graph.shape(it.normalised);
  const int64_t parts = ceil_div(shape[0], op.part_rows);
  const auto sums = [&](Value terms) {
    if (const int64_t missing = parts * op.part_rows - shape[0]; missing > 0) {
      terms = graph.add(Pad{.before = {0, 0}, .after = {missing, 0}}, {terms});
    }
    return sum(graph, build::reshape(graph, terms, {parts, op.part_rows, shape[1]}), {1});
  };
  const Value dy = operands[LayerNormSums::kDy];
  return build::concat(graph, {sums(build::cast(graph, dy, kWide)), sums(times(graph, dy, it.normalised))}, 1);
}

Value expanded(Graph& graph, const LayerNormGradient& op, const Operands& operands) {
  const NormalisedRows it(graph, operands[LayerNormGradient::kX], op.epsilon, op.centered);
  const Value dn = times(graph, operands[LayerNormGradient::kDy], operands[LayerNormGradient::kWeight]);
  const Value dx = before_normalising(graph, dn, op.centered ? mean(graph, dn, {1}) : kNoValue, it.normalised,
                                      mean(graph, times(graph, dn, it.normalised), {1}), it.inverse_deviation);
  return build::cast(graph, plus(graph, dx, operands[LayerNormGradient::kResidual]),
                     graph.dtype(operands[LayerNormGradient::kX]));
}

// The softmax of a block's scaled and masked products. A query that may attend to no key gets zeros.
Value attention_weights(Graph& graph, Value products, Value mask, float scale) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  const Value scores = build::formula(
      graph, kWide,
      [&](Term product, Term masked) {
        if (mask == kNoValue) return product * scale;
        return graph.dtype(mask) == DType::kBool ? select(masked, product * scale, number(product, kLowest))
                                                 : product * scale + masked;
      },
      products, mask);
  const Value weights = build::softmax(graph, scores, 3);
  if (mask == kNoValue) return weights;
  return build::formula(
      graph, kWide,
      [](Term weight, Term most) { return select(is_equal(most, number(most, kLowest)), number(most, 0), weight); },
      weights, reduced(graph, scores, {3}, Reduce::Kind::kMax));
}

Value expanded(Graph& graph, const AttentionGradient& op, const Operands& operands) {
  const DType dtype = graph.dtype(operands[AttentionGradient::kQuery]);
  const auto by_head = [&](size_t operand) {
    return build::cast(graph, build::permute(graph, operands[operand], {0, 2, 1, 3}), kWide);
  };
  const auto turned = [&](Value x) { return build::permute(graph, x, {0, 1, 3, 2}); };
  // TF32 holds 16-bit operands exactly.
  const auto product = [&](Value a, Value b) { return build::matmul(graph, a, b, dtype != kWide); };
  const Value query = by_head(AttentionGradient::kQuery);
  const Value key = by_head(AttentionGradient::kKey);
  const Value value = by_head(AttentionGradient::kValue);
  const Value dy = by_head(AttentionGradient::kDy);
  const Value offset = sum(graph, times(graph, dy, by_head(AttentionGradient::kResult)), {3});
  const Shape shape = graph.shape(query);
  const int64_t keys = graph.shape(key)[2];

  const int64_t block = std::max<int64_t>(kMostScores / (shape[0] * shape[1] * keys), 64);
  Operands dquery;
  Value dkey = kNoValue;
  Value dvalue = kNoValue;
  for (int64_t first = 0; first < shape[2]; first += block) {
    const int64_t length = std::min(block, shape[2] - first);
    const auto rows = [&](Value x) { return x == kNoValue ? x : build::slice(graph, x, 2, first, length); };
    Value mask = rows(operands[AttentionGradient::kMask]);
    if (op.causal) {
      const Value own = rows(build::reshape(graph, graph.add(Iota{.length = shape[2]}), {1, 1, shape[2], 1}));
      mask = build::apply(graph, Opcode::kLessEqual, {graph.add(Iota{.length = keys}), own}, DType::kBool);
    }
    const Value weights = attention_weights(graph, product(rows(query), turned(key)), mask, op.scale);
    const Value dscores = build::formula(
        graph, kWide, [&](Term weight, Term dweight, Term common) { return weight * (dweight - common) * op.scale; },
        weights, product(rows(dy), turned(value)), rows(offset));
    dvalue = plus(graph, product(turned(weights), rows(dy)), dvalue);
    dkey = plus(graph, product(turned(dscores), rows(query)), dkey);
    dquery.push_back(product(dscores, key));
  }
  Operands parts{build::concat(graph, dquery, 2), dkey, dvalue};
  for (Value& part : parts) {
    const int64_t tokens = shape[0] * graph.shape(part)[2];
    part = build::cast(graph, build::permute(graph, part, {0, 2, 1, 3}), dtype);
    part = build::reshape(graph, part, {tokens, shape[1], shape[3]});
  }
  return build::concat(graph, parts, 0);
}

}  // namespace

Value expand(Graph& graph, Value value) {
  const auto expand_copy = [&]<class T>(const T& op) {
    // Copies, since adding nodes moves the originals.
    if constexpr (requires { expanded(graph, op, Operands()); }) {
      return expanded(graph, T(op), Operands(graph[value].operands));
    }
    return kNoValue;
  };
  return std::visit(expand_copy, graph[value].op);
}

Value reversed(Graph& graph, Value x, int64_t axis) {
  Operands parts;
  for (int64_t i = graph.shape(x)[axis]; i-- > 0;) parts.push_back(build::slice(graph, x, axis, i, 1));
  return build::concat(graph, parts, axis);
}

}  // namespace headrace::gradients

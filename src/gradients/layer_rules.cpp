// The gradient rules of products, convolutions, resampling, norms and attention, before any epilogue is fused.
#include <algorithm>

#include "gradients/recompute.h"
#include "gradients/rules.h"
#include "graph/build.h"
#include "graph/formula.h"
#include "graph/layers.h"

namespace headrace::gradients {
namespace {

using build::Term;

// Enough blocks to fill a GPU, and few enough for their sums to be added in no time.
constexpr int64_t kLayerNormParts = 128;
// Among fewer sums, such as those for the bias of a UNet's last layer, the errors of rounding to 16 bits do not average
// out. They stay in float32, but still overflow where PyTorch's do.
constexpr int64_t kLeastRoundedSums = 32;

// x [..., width] -> its sum over all other axes, in the dtype of the gradient of `parameter`.
Value sum_for(Graph& graph, Value x, Value parameter) {
  const int64_t width = graph.shape(x).back();
  const Value rows = build::reshape(graph, x, {1, graph.type(x).elements() / width, width});
  const DType dtype = gradient_dtype(graph, parameter);
  const bool stays_wide = width < kLeastRoundedSums && dtype == DType::kFloat32;
  Value sums = graph.add(ColumnSums{.dtype = dtype}, {stays_wide ? build::cast(graph, rows, dtype) : rows});
  if (stays_wide && graph.dtype(x) == DType::kFloat16) {
    const auto overflowing = [](Term sum) {
      const Term rounded = call(Opcode::kRoundToFloat16, sum);
      return select(is_equal(rounded - rounded, number(sum, 0)), sum, rounded);
    };
    sums = build::formula(graph, dtype, overflowing, sums);
  }
  return build::reshape(graph, sums, {width});
}

// [out, in, taps_h, taps_w] -> [in, taps_h, taps_w, out], straight from the float32 weight if its cast is not kept.
Value turned_weight(Graph& graph, Value weight) {
  const bool is_kept = graph.type(weight).bytes() < kLeastRecomputedWeightBytes;
  const Value source = is_kept ? weight : before_narrowing(graph, weight);
  return graph.add(PackWeight{.dtype = graph.dtype(weight), .transposed = true}, {source});
}

// `sums` is [parts, 2, width]: those for the bias, then those for the weight.
template <class Norm>
void give_affine_gradients(Visit& visit, Value sums) {
  for (const size_t position : {Norm::kWeight, Norm::kBias}) {
    if (!visit.wanted[position]) continue;
    const Value terms = build::slice(visit.graph, sums, 1, position == Norm::kWeight ? 1 : 0, 1);
    visit.gradients[position] = sum_for(visit.graph, terms, visit.operands[position]);
  }
}

// The sum of each run of `factor` neighbours on an axis.
Value sum_of_runs(Graph& graph, Value x, int64_t axis, int64_t factor, DType dtype) {
  const int64_t length = graph.shape(x)[axis] / factor;
  Value sum = build::slice(graph, x, axis, 0, length, factor);
  for (int64_t i = 1; i < factor; ++i) {
    const Value term = build::slice(graph, x, axis, i, length, factor);
    sum = build::apply(graph, Opcode::kAdd, {sum, term}, i + 1 < factor ? DType::kFloat32 : dtype);
  }
  return sum;
}

// For any step: a product with the matrix that says which outputs show each input.
Value sum_of_repeats(Graph& graph, Value x, int64_t axis, int64_t length, float step) {
  const Shape shape = graph.shape(x);
  const Value inputs = build::reshape(graph, graph.add(Iota{.length = length}), {length, 1});
  const Value selectors = build::formula(
      graph, graph.dtype(x),
      [&](Term input, Term output) {
        const Term last = number(output, static_cast<float>(length - 1));
        return is_equal(input, call(Opcode::kMin, call(Opcode::kFloor, output * step), last));
      },
      inputs, graph.add(Iota{.length = shape[axis]}));
  const int64_t outer = element_count({shape.begin(), shape.begin() + axis});
  const Value columns = build::reshape(graph, x, {outer, shape[axis], element_count(shape) / outer / shape[axis]});
  Shape result = shape;
  result[axis] = length;
  return build::reshape(graph, build::matmul(graph, selectors, columns, false), result);
}

// A convolution of dy, with zeros between its pixels, by the turned weight.
Value input_gradient(Graph& graph, const Conv2d& op, Value dy, Value weight, const Shape& x) {
  const Size2d taps = op.taps(graph.shape(weight));
  Conv2d turned{.dilation = op.dilation, .allow_tf32 = op.allow_tf32};
  Size2d skipped{};
  for (int64_t i = 0; i < 2; ++i) {
    Shape spread = graph.shape(dy);
    const Slice pixels{.axis = 1 + i, .length = spread[1 + i], .step = op.stride[i]};
    spread[1 + i] *= op.stride[i];
    dy = unsliced(graph, dy, pixels, spread);
    const int64_t reach = (taps[i] - 1) * op.dilation[i];
    skipped[i] = std::max<int64_t>(op.pad_before[i] - reach, 0);
    turned.pad_before[i] = std::max<int64_t>(reach - op.pad_before[i], 0);
    turned.pad_after[i] = std::max<int64_t>(skipped[i] + x[1 + i] + reach - spread[1 + i] - turned.pad_before[i], 0);
  }
  const Value kernel = build::permute(graph, turned_weight(graph, weight), {0, 3, 1, 2});
  const Value dx = graph.add(turned, {dy, kernel, kNoValue, kNoValue, kNoValue});
  return build::slice(graph, build::slice(graph, dx, 1, skipped[0], x[1]), 2, skipped[1], x[2]);
}

}  // namespace

void apply_rule(const Linear& op, Visit& visit) {
  Graph& graph = visit.graph;
  const Value dy = visit.typed_dy();
  const Value weight = visit.operands[Linear::kWeight];
  const int64_t rows = visit.shape_of(Linear::kX)[0];
  const int64_t out = graph.shape(weight)[0];
  const int64_t in = graph.shape(weight)[1];
  if (visit.wanted[Linear::kBias]) visit.gradients[Linear::kBias] = sum_for(graph, dy, visit.operands[Linear::kBias]);
  if (visit.wanted[Linear::kWeight]) {
    const Value x = build::reshape(graph, visit.operands[Linear::kX], {1, 1, rows, in});
    const Value line = build::reshape(graph, dy, {1, 1, rows, out});
    visit.gradients[Linear::kWeight] =
        graph.add(WeightGradient{.dtype = gradient_dtype(graph, weight), .allow_tf32 = op.allow_tf32}, {x, line});
  }
  if (visit.wanted[Linear::kX]) {
    const Value turned = turned_weight(graph, build::reshape(graph, weight, {out, in, 1, 1}));
    visit.gradients[Linear::kX] =
        build::linear(graph, dy, build::reshape(graph, turned, {in, out}), kNoValue, op.allow_tf32);
  }
}

void apply_rule(const MatMul& op, Visit& visit) {
  Graph& graph = visit.graph;
  const Value dy = visit.typed_dy();
  const auto turned = [&](size_t position) { return build::permute(graph, visit.operands[position], {0, 1, 3, 2}); };
  if (visit.wanted[MatMul::kB]) visit.gradients[MatMul::kB] = graph.add(op, {turned(MatMul::kA), dy});
  if (visit.wanted[MatMul::kA]) visit.gradients[MatMul::kA] = graph.add(op, {dy, turned(MatMul::kB)});
}

void apply_rule(const Conv2d& op, Visit& visit) {
  Graph& graph = visit.graph;
  const Value dy = visit.typed_dy();
  const Value weight = visit.operands[Conv2d::kWeight];
  if (visit.wanted[Conv2d::kBias]) visit.gradients[Conv2d::kBias] = sum_for(graph, dy, visit.operands[Conv2d::kBias]);
  if (visit.wanted[Conv2d::kWeight]) {
    const WeightGradient gradient{.taps = op.taps(graph.shape(weight)),
                                  .stride = op.stride,
                                  .dilation = op.dilation,
                                  .pad_before = op.pad_before,
                                  .dtype = gradient_dtype(graph, weight),
                                  .allow_tf32 = op.allow_tf32};
    const Value flat = graph.add(gradient, {visit.operands[Conv2d::kX], dy});
    visit.gradients[Conv2d::kWeight] = build::reshape(graph, flat, visit.shape_of(Conv2d::kWeight));
  }
  if (visit.wanted[Conv2d::kX]) {
    visit.gradients[Conv2d::kX] = input_gradient(graph, op, dy, weight, visit.shape_of(Conv2d::kX));
  }
}

void apply_rule(const ResizeNearest& op, Visit& visit) {
  constexpr int64_t kLongestRun = 4;
  const Shape x = visit.shape_of(0);
  Value dx = visit.typed_dy();
  for (int64_t i = 0; i < 2; ++i) {
    const int64_t factor = op.size[i] / x[1 + i];
    // Other factors' steps are rounded, so that a run may end a pixel early.
    const bool repeats = op.size[i] == factor * x[1 + i] && factor != 3 && factor <= kLongestRun &&
                         op.step[i] * static_cast<float>(factor) == 1;
    dx = repeats ? sum_of_runs(visit.graph, dx, 1 + i, factor, visit.graph.dtype(dx))
                 : sum_of_repeats(visit.graph, dx, 1 + i, x[1 + i], op.step[i]);
  }
  visit.gradients[0] = dx;
}

void apply_rule(const Pool2d& op, Visit& visit) {
  Graph& graph = visit.graph;
  const Shape x = visit.shape_of(0);
  const Shape y = graph.shape(visit.value);
  const auto count = static_cast<float>(op.window[0] * op.window[1]);
  const Value share = build::formula(
      graph, graph.dtype(visit.value), [&](Term dy) { return dy / number(dy, count); }, visit.dy);
  const Value windows = build::broadcast(graph, build::reshape(graph, share, {y[0], y[1], 1, y[2], 1, y[3]}),
                                         {y[0], y[1], op.window[0], y[2], op.window[1], y[3]});
  const Shape covered{y[0], y[1] * op.window[0], y[2] * op.window[1], y[3]};
  visit.gradients[0] = graph.add(Pad{.before = Shape(4, 0), .after = {0, x[1] - covered[1], x[2] - covered[2], 0}},
                                 {build::reshape(graph, windows, covered)});
}

void apply_rule(const GroupNorm& op, Visit& visit) {
  Graph& graph = visit.graph;
  const Value x = visit.operands[GroupNorm::kX];
  std::vector<Value> operands{x, visit.typed_dy(), visit.operands[GroupNorm::kWeight], visit.operands[GroupNorm::kBias],
                              graph.add(GroupMoments{.groups = op.groups}, {x})};
  const Value sums =
      graph.add(GroupNormSums{.groups = op.groups, .epsilon = op.epsilon, .activation = op.activation}, operands);
  give_affine_gradients<GroupNorm>(visit, sums);
  if (!visit.wanted[GroupNorm::kX]) return;
  operands.insert(operands.end(), {sums, kNoValue});
  visit.gradients[GroupNorm::kX] =
      graph.add(GroupNormGradient{.groups = op.groups, .epsilon = op.epsilon, .activation = op.activation}, operands);
}

void apply_rule(const LayerNorm& op, Visit& visit) {
  Graph& graph = visit.graph;
  const Value x = visit.operands[LayerNorm::kX];
  const Value dy = visit.typed_dy();
  if (visit.wanted[LayerNorm::kWeight] || visit.wanted[LayerNorm::kBias]) {
    const LayerNormSums sums{
        .epsilon = op.epsilon, .centered = op.centered, .part_rows = ceil_div(graph.shape(x)[0], kLayerNormParts)};
    give_affine_gradients<LayerNorm>(visit, graph.add(sums, {x, dy}));
  }
  if (!visit.wanted[LayerNorm::kX]) return;
  visit.gradients[LayerNorm::kX] = graph.add(LayerNormGradient{.epsilon = op.epsilon, .centered = op.centered},
                                             {x, dy, visit.operands[LayerNorm::kWeight], kNoValue});
}

void apply_rule(const Attention& op, Visit& visit) {
  Graph& graph = visit.graph;
  std::vector<Value> operands = visit.operands;
  operands.insert(operands.end(), {visit.value, visit.typed_dy()});
  const Value all = graph.add(AttentionGradient{.scale = op.scale, .causal = op.causal}, operands);
  int64_t start = 0;
  for (const size_t position : {Attention::kQuery, Attention::kKey, Attention::kValue}) {
    const Shape shape = visit.shape_of(position);
    const int64_t tokens = shape[0] * shape[1];
    if (visit.wanted[position]) {
      visit.gradients[position] = build::reshape(graph, build::slice(graph, all, 0, start, tokens), shape);
    }
    start += tokens;
  }
}

}  // namespace headrace::gradients

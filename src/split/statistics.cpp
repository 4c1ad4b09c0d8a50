#include "split/statistics.h"

#include <algorithm>
#include <numeric>

#include "graph/build.h"
#include "graph/layers.h"

namespace headrace::split {
namespace {

constexpr DType kFloat = DType::kFloat32;
constexpr int64_t kMostFolds = 32;

// [batch, positions, channels] -> [batch, 1, channels]. Channels alone are too few sums to keep a device busy, so the
// strip is first folded onto a part of itself.
Value sum_positions(Graph& graph, Value x) {
  const Shape shape = graph.shape(x);
  int64_t folds = kMostFolds;
  while (shape[1] % folds != 0) --folds;
  for (const int64_t terms : {folds, shape[1] / folds}) {
    if (terms == 1) continue;
    const Value stacked = build::reshape(graph, x, {shape[0], terms, graph.type(x).elements() / (shape[0] * terms)});
    x = build::reduce(graph, stacked, {1}, Reduce::Kind::kSum);
  }
  return build::reshape(graph, x, {shape[0], 1, shape[2]});
}

// (x - sums / count)^2
Value squared_differences(Graph& graph, Value x, Value sums, int64_t count) {
  const Shape shape = graph.shape(x);
  const Elementwise op{.result = {kFloat, shape},
                       .program = {{.opcode = Opcode::kConstant, .constant = 1 / static_cast<float>(count)},
                                   {Opcode::kMul, {1, 2}},
                                   {Opcode::kSub, {0, 3}},
                                   {Opcode::kMul, {4, 4}}}};
  return graph.add(op, {x, build::broadcast(graph, sums, shape)});
}

// [batch, strips, channels] -> [batch, 1, channels], where each channel has the sum over its whole group.
Value sum_groups(Graph& graph, Value x, int64_t groups) {
  const Shape shape = graph.shape(x);
  const Value grouped = build::reshape(graph, x, {shape[0], shape[1], groups, shape[2] / groups});
  const Value sums =
      build::reshape(graph, build::reduce(graph, grouped, {1, 3}, Reduce::Kind::kSum), {shape[0], groups, 1});
  return build::reshape(graph, build::broadcast(graph, sums, {shape[0], groups, shape[2] / groups}),
                        {shape[0], 1, shape[2]});
}

// [1, counts, 1], with one constant for each run of equal counts.
Value count_column(Graph& graph, const std::vector<int64_t>& counts) {
  std::vector<Value> runs;
  for (auto first = counts.begin(); first != counts.end();) {
    const auto last = std::find_if(first, counts.end(), [&](int64_t count) { return count != *first; });
    runs.push_back(build::constant(graph, static_cast<float>(*first), {kFloat, {1, last - first, 1}}));
    first = last;
  }
  return build::concat(graph, runs, 1);
}

std::optional<Opcode> opcode_of(Activation activation) {
  switch (activation) {
    case Activation::kRelu: return Opcode::kRelu;
    case Activation::kSilu: return Opcode::kSilu;
    case Activation::kGelu: return Opcode::kGelu;
    case Activation::kGeluTanh: return Opcode::kGeluTanh;
    default: return {};
  }
}

}  // namespace

void StripNorm::measure(Value x) {
  Graph& graph = *graph_;
  positions_.push_back(graph.shape(x)[1]);
  sums_.push_back(sum_positions(graph, build::cast(graph, x, kFloat)));
  squares_.push_back(sum_positions(graph, squared_differences(graph, x, sums_.back(), positions_.back())));
}

std::array<Value, 2> StripNorm::finish(Value weight, Value bias) const {
  Graph& graph = *graph_;
  const auto apply = [&](Opcode opcode, const std::vector<Value>& operands) {
    return build::apply(graph, opcode, operands, kFloat);
  };
  const auto number = [&](float constant) { return build::constant(graph, constant, {kFloat, {}}); };
  const Value sums = build::concat(graph, sums_, 1);
  const int64_t group_channels = graph.shape(sums)[2] / op_.groups;
  const Value elements = number(static_cast<float>(std::reduce(positions_.begin(), positions_.end()) * group_channels));
  const auto group_mean = [&](Value x) { return apply(Opcode::kDiv, {sum_groups(graph, x, op_.groups), elements}); };

  const Value mean = group_mean(sums);
  const Value counts = count_column(graph, positions_);
  const Value offsets = apply(Opcode::kSub, {apply(Opcode::kDiv, {sums, counts}), mean});
  const Value between = apply(Opcode::kMul, {apply(Opcode::kMul, {offsets, offsets}), counts});
  const Value variance = group_mean(apply(Opcode::kAdd, {build::concat(graph, squares_, 1), between}));

  Value scale = apply(Opcode::kRsqrt, {apply(Opcode::kAdd, {variance, number(op_.epsilon)})});
  if (weight != kNoValue) scale = apply(Opcode::kMul, {scale, weight});
  return {scale, apply(Opcode::kSub, {bias == kNoValue ? number(0) : bias, apply(Opcode::kMul, {mean, scale})})};
}

Value normalise(Graph& graph, Value x, Value scale, Value shift, Activation activation) {
  Elementwise op{.result = graph.type(x), .program = {{Opcode::kMul, {0, 1}}, {Opcode::kAdd, {3, 2}}}};
  if (const std::optional<Opcode> opcode = opcode_of(activation)) op.program.push_back({*opcode, {4}});
  return graph.add(std::move(op), {x, scale, shift});
}

}  // namespace headrace::split

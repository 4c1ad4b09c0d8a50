// Moves what comes before a 1D convolution into it: padding, a leaky ReLU, a snake, and an instance norm with style.
// The convolution applies them as it reads, so they are never stored. That is cheap enough to repeat for each reader.
#include <algorithm>
#include <utility>

#include "graph/build.h"
#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {
namespace {

// Walks back from a convolution's x, through views and elementwise ops, and keeps track of where x's axes are.
class Walk {
 public:
  Walk(Graph& graph, Value x) : graph_(&graph), shape_(graph.shape(x)), strides_(row_major_strides(shape_)) {
    go_to(x);
  }

  Value at() const { return chains_.back().source; }
  bool is(Opcode opcode) const { return strides_ && sole_opcode(*graph_, at()) == opcode; }
  Value operand(size_t index) const { return (*graph_)[at()].operands[index]; }
  // Here, the value is laid out as x is.
  bool is_aligned() const { return graph_->shape(at()) == shape_ && has_strides(row_major_strides(shape_)); }
  bool has_channels_as_rows() const {
    return graph_->shape(at()) == Shape{shape_[2], shape_[1]} && has_strides({1, shape_[2]});
  }
  // Both have come to the same elements of the same value.
  bool meets(const Walk& other) const { return at() == other.at() && other.strides_ && has_strides(*other.strides_); }

  // `value` has the shape of at().
  void go_to(Value value) {
    chains_.emplace_back(*graph_, value);
    if (strides_) strides_ = chains_.back().backward(std::as_const(*graph_), *strides_);
  }

  // The present value, shown as x is.
  Value shown() const {
    Value value = at();
    for (size_t i = chains_.size(); i-- > 0;) value = chains_[i].forward(*graph_, value);
    return value;
  }

  // [batch or 1, channels], if `value`, of the shape of at(), is a broadcast that does not change along x's length.
  Value per_channel(Value value) const {
    if ((*graph_)[value].as<Broadcast>() == nullptr) return kNoValue;
    const Value small = (*graph_)[value].operands[0];
    const Shape sizes = graph_->shape(small);
    const size_t skipped = strides_->size() - sizes.size();
    Shape rows{1, 1};
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const int64_t stride = (*strides_)[skipped + axis];
      if (sizes[axis] == 1) continue;
      if (stride == 1 && sizes[axis] == shape_[2]) {
        rows[1] = shape_[2];
      } else if (stride == shape_[1] * shape_[2] && sizes[axis] == shape_[0] && rows[1] == 1) {
        rows[0] = shape_[0];
      } else {
        return kNoValue;
      }
    }
    return build::broadcast(*graph_, build::reshape(*graph_, small, rows), {rows[0], shape_[2]});
  }

  // If the present value combines another with one number for each channel, goes to the other and returns those.
  Value peel(Opcode opcode) {
    for (size_t side = 0; side < 2 && is(opcode); ++side) {
      const Value rows = per_channel(operand(side));
      if (rows == kNoValue) continue;
      go_to(operand(1 - side));
      return rows;
    }
    return kNoValue;
  }

 private:
  bool has_strides(const Strides& strides) const {
    const Shape& shape = graph_->shape(at());
    return strides_ &&
           Layout{.shape = shape, .strides = strides}.coincides_with({.shape = shape, .strides = *strides_});
  }

  Graph* graph_;
  Shape shape_;
  std::optional<Strides> strides_;  // Where each element of at() is in x.
  std::vector<ViewChain> chains_;
};

// conv(pad(x)) -> conv(x), where only the length is padded.
bool take_padding(Graph& graph, Conv1d& conv, Value& x) {
  const auto* permute = graph[x].as<Permute>();
  const Axes order = permute != nullptr ? permute->order : identity_axes(3);
  const Node& source = graph[permute != nullptr ? graph[x].operands[0] : x];
  const auto* pad = source.as<Pad>();
  if (pad == nullptr || conv.transposed) return false;
  const Shape before = permuted(pad->before, order);
  const Shape after = permuted(pad->after, order);
  if (before[0] + after[0] + before[2] + after[2] > 0) return false;
  conv.pad_before += before[1];
  conv.pad_after += after[1];
  x = build::permute(graph, source.operands[0], order);
  return true;
}

bool take_leaky_relu(const Graph& graph, Walk& walk, Conv1d& conv) {
  const std::optional<float> slope = walk.is(Opcode::kLeakyRelu) ? constant_at(graph, walk.operand(1)) : std::nullopt;
  if (!slope) return false;
  conv.negative_slope = *slope;
  walk.go_to(walk.operand(0));
  return true;
}

// u + amplitude * sin(frequency * u)^2
bool take_snake(Graph& graph, Walk& walk, std::vector<Value>& operands) {
  for (size_t side = 0; side < 2 && walk.is(Opcode::kAdd); ++side) {
    Walk wave = walk;
    wave.go_to(walk.operand(side));
    const Value amplitude = wave.peel(Opcode::kMul);
    const bool is_square = (wave.is(Opcode::kMul) && wave.operand(0) == wave.operand(1)) ||
                           (wave.is(Opcode::kPow) && constant_at(graph, wave.operand(1)) == 2.F);
    if (amplitude == kNoValue || !is_square) continue;
    wave.go_to(wave.operand(0));
    if (!wave.is(Opcode::kSin)) continue;
    wave.go_to(wave.operand(0));
    const Value frequency = wave.peel(Opcode::kMul);
    Walk straight = walk;
    straight.go_to(walk.operand(1 - side));
    if (frequency == kNoValue || graph.shape(frequency)[0] * graph.shape(amplitude)[0] > 1 || !wave.meets(straight))
      continue;
    const Shape row{graph.shape(frequency)[1]};
    operands[Conv1d::kFrequency] = build::reshape(graph, frequency, row);
    operands[Conv1d::kAmplitude] = build::reshape(graph, amplitude, row);
    walk = straight;
    return true;
  }
  return false;
}

// a combined with b, either of which may be left out.
Value combined(Graph& graph, Opcode opcode, Value a, Value b) {
  if (a == kNoValue || b == kNoValue) return a == kNoValue ? b : a;
  return build::apply(graph, opcode, {a, b}, DType::kFloat32);
}

// A gain that is some numbers plus a constant needs no kernel of its own for the sum.
Value without_base(Graph& graph, Value gain, NormFactors& factors) {
  factors.base_gain = gain == kNoValue ? 1 : 0;
  if (gain == kNoValue) return gain;
  const ViewChain chain(graph, gain);
  for (size_t side = 0; side < 2 && sole_opcode(graph, chain.source) == Opcode::kAdd; ++side) {
    const std::optional<float> base = constant_at(graph, graph[chain.source].operands[side]);
    if (!base) continue;
    factors.base_gain = *base;
    return chain.forward(graph, graph[chain.source].operands[1 - side]);
  }
  return gain;
}

// A group norm of single channels normalises each over x's length, and so does a bare layer norm whose rows they are.
std::optional<float> instance_norm_epsilon(const Graph& graph, const Walk& walk) {
  const Node& node = graph[walk.at()];
  const auto has_only = [&](std::ptrdiff_t count) {
    return std::all_of(node.operands.begin() + count, node.operands.end(), [](Value it) { return it == kNoValue; });
  };
  if (const auto* norm = node.as<GroupNorm>()) {
    const bool matches = walk.is_aligned() && norm->groups == node.type.shape[2] && has_only(GroupNorm::kMoments);
    if (matches && norm->activation == Activation::kNone) return norm->epsilon;
  } else if (const auto* norm = node.as<LayerNorm>()) {
    const bool matches = walk.has_channels_as_rows() && norm->centered && !norm->unit_length && has_only(1);
    if (matches && norm->activation == Activation::kNone) return norm->epsilon;
  }
  return {};
}

// instance_norm(u) * gain + shift, where the last two may be missing.
bool take_norm(Graph& graph, Walk& walk, std::vector<Value>& operands) {
  Walk styled = walk;
  Value shift = styled.peel(Opcode::kAdd);
  Value gain = styled.peel(Opcode::kMul);
  const std::optional<float> epsilon = instance_norm_epsilon(graph, styled);
  if (!epsilon) return false;
  static_assert(+GroupNorm::kWeight == +LayerNorm::kWeight && +GroupNorm::kBias == +LayerNorm::kBias);
  const Value weight = styled.operand(GroupNorm::kWeight);
  if (const Value bias = styled.operand(GroupNorm::kBias); bias != kNoValue) {
    shift = combined(graph, Opcode::kAdd, combined(graph, Opcode::kMul, bias, gain), shift);
  }
  NormFactors factors{.epsilon = *epsilon};
  gain = without_base(graph, combined(graph, Opcode::kMul, weight, gain), factors);
  styled.go_to(styled.operand(0));
  const Value x = styled.shown();
  const Shape rows{graph.shape(x)[0], graph.shape(x)[2]};
  const auto for_each_sample = [&](Value style) {
    return style == kNoValue ? style : build::broadcast(graph, style, rows);
  };
  operands[Conv1d::kFactors] = graph.add(factors, {x, for_each_sample(gain), for_each_sample(shift)});
  walk = Walk(graph, x);
  return true;
}

}  // namespace

Value fuse_prologue(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  if (graph[value].as<Conv1d>() == nullptr) return kNoValue;
  Conv1d conv = *graph[value].as<Conv1d>();
  std::vector<Value> operands = graph[value].operands;
  if (conv.negative_slope != 1 || operands[Conv1d::kFactors] != kNoValue || operands[Conv1d::kFrequency] != kNoValue) {
    return kNoValue;
  }
  bool changed = take_padding(graph, conv, operands[Conv1d::kX]);
  Walk walk(graph, operands[Conv1d::kX]);
  changed |= take_leaky_relu(graph, walk, conv);
  changed |= take_snake(graph, walk, operands);
  changed |= take_norm(graph, walk, operands);
  if (!changed) return kNoValue;
  operands[Conv1d::kX] = walk.shown();
  return graph.add(conv, std::move(operands));
}

}  // namespace headrace::rules

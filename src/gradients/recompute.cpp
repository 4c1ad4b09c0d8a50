#include "gradients/recompute.h"

#include <algorithm>
#include <numeric>

namespace headrace::gradients {
namespace {

bool is_cheap(const Node& node) {
  return node.as<Elementwise>() != nullptr || node.as<GroupNorm>() != nullptr || node.as<LayerNorm>() != nullptr ||
         node.as<ResizeNearest>() != nullptr || node.as<Pad>() != nullptr;
}

// Decides, for each forward value, whether the backward pass reads it or a twin.
class Chooser {
 public:
  explicit Chooser(const TrainingGraph& training)
      : graph_(training.graph), size_(training.forward_size), source_(size_), is_weight_(size_), is_needed_(size_) {
    for (Value value = 0; value < size_; ++value) {
      const Node& node = graph_[value];
      source_[value] = is_view(node.op) ? source_[node.operands[0]] : value;
      const auto* input = node.as<Input>();
      const bool only_moves = is_view(node.op) || node.as<Elementwise>() != nullptr || node.as<Concat>() != nullptr;
      is_weight_[value] = input != nullptr
                              ? input->stable
                              : node.as<Number>() != nullptr ||
                                    (only_moves && all_operands(value, [&](Value it) { return is_weight_[it]; }));
    }
    find_needed();
  }

  // An activation function of a value that is kept anyway, for a reader that can fuse it.
  bool is_inlined(Value reader, Value value) const {
    return can_inline(reader, value) && is_at_hand(graph_[value].operands[0]);
  }

  std::vector<bool> choose(const Recomputation& recomputation) const {
    std::vector<bool> again(size_);
    const std::vector<int64_t> stretch = stretch_of_each(recomputation.stretches);
    std::vector<bool> is_read_later(size_);
    for (Value value = 0; value < size_; ++value) {
      if (is_view(graph_[value].op)) continue;
      for (const Value operand : graph_[value].operands) {
        if (operand != kNoValue && stretch[source_[operand]] != stretch[value]) is_read_later[source_[operand]] = true;
      }
    }
    std::vector<bool> is_near(size_);  // At hand, or a few cheap ops away from what is.
    for (Value value = 0; value < size_; ++value) {
      const Node& node = graph_[value];
      const bool follows = is_cheap(node) && all_operands(value, [&](Value it) { return is_near[source_[it]]; });
      is_near[value] = follows || is_at_hand(value);
      if (is_view(node.op)) {
        again[value] = again[source_[value]];
      } else if (is_weight_[value]) {
        again[value] = !is_given(node.op) && node.type.bytes() >= kLeastRecomputedWeightBytes;
      } else if (stretch[value] < stretch.back()) {
        again[value] = !is_given(node.op) && !is_read_later[value];
      } else {
        again[value] = recomputation.cheap_ops && follows;
      }
    }
    return again;
  }

 private:
  template <class Predicate>
  bool all_operands(Value value, Predicate holds) const {
    return std::ranges::all_of(graph_[value].operands, [&](Value it) { return it == kNoValue || holds(it); });
  }

  bool is_at_hand(Value value) const {
    const Value source = source_[value];
    return is_needed_[source] || is_weight_[source] || is_given(graph_[source].op);
  }

  bool can_inline(Value reader, Value value) const {
    return graph_[reader].as<Elementwise>() != nullptr && graph_[value].as<Elementwise>() != nullptr &&
           graph_[value].operands.size() == 1;
  }

  void find_needed() {
    std::vector<bool> is_live(graph_.size());
    std::vector<Value> inlinable;
    for (const Output& output : graph_.outputs()) is_live[output.value] = true;
    for (Value reader = graph_.size(); reader-- > size_;) {
      if (!is_live[reader]) continue;
      for (const Value operand : graph_[reader].operands) {
        if (operand == kNoValue) continue;
        is_live[operand] = true;
        if (operand >= size_) continue;
        if (can_inline(reader, operand)) {
          inlinable.push_back(operand);
        } else {
          is_needed_[source_[operand]] = true;
        }
      }
    }
    std::ranges::sort(inlinable);
    for (const Value value : inlinable) is_needed_[value] = is_needed_[value] || !is_at_hand(graph_[value].operands[0]);
  }

  int64_t activation_bytes(Value value) const {
    const bool counts = source_[value] == value && !is_weight_[value] && !is_given(graph_[value].op);
    return counts ? graph_.type(value).bytes() : 0;
  }

  // For each position, the activations made up to it that are read after it.
  std::vector<int64_t> crossing_bytes() const {
    std::vector<Value> last_reader(size_);
    std::iota(last_reader.begin(), last_reader.end(), 0);
    for (Value value = 0; value < size_; ++value) {
      for (const Value operand : graph_[value].operands) {
        if (operand != kNoValue) last_reader[source_[operand]] = value;
      }
    }
    std::vector<int64_t> bytes(size_);
    for (Value value = 0; value < size_; ++value) {
      bytes[value] += activation_bytes(value);
      bytes[last_reader[value]] -= activation_bytes(value);
    }
    std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
    return bytes;
  }

  // Stretches hold about equal parts of what is needed. Each ends where, nearby, the least crosses.
  std::vector<int64_t> stretch_of_each(int64_t count) const {
    std::vector<int64_t> stretch(size_);
    if (count == 1) return stretch;
    std::vector<int64_t> needed(size_);
    for (Value value = 0; value < size_; ++value) needed[value] = is_needed_[value] ? activation_bytes(value) : 0;
    std::partial_sum(needed.begin(), needed.end(), needed.begin());
    const std::vector<int64_t> crossing = crossing_bytes();
    const int64_t share = needed.back() / count;
    for (int64_t i = 1; i < count; ++i) {
      const auto first = std::ranges::lower_bound(needed, i * share - share / 4) - needed.begin();
      const auto last = std::ranges::upper_bound(needed, i * share + share / 4) - needed.begin();
      const auto end = std::min_element(crossing.begin() + first, crossing.begin() + last) - crossing.begin() + 1;
      if (end < size_) stretch[end] = 1;
    }
    std::partial_sum(stretch.begin(), stretch.end(), stretch.begin());
    return stretch;
  }

  const Graph& graph_;
  Value size_;
  std::vector<Value> source_;    // Behind any views.
  std::vector<bool> is_weight_;  // Or made from weights and numbers by casts and the like.
  std::vector<bool> is_needed_;  // The backward pass reads it.
};

class Copier {
 public:
  Copier(const TrainingGraph& training, const Recomputation& recomputation)
      : old_(training.graph),
        forward_size_(training.forward_size),
        chooser_(training),
        again_(chooser_.choose(recomputation)),
        new_(old_.empty_like()),
        renamed_(old_.size(), kNoValue) {}

  Graph run() && {
    for (Value value = 0; value < forward_size_; ++value) {
      new_.add(old_[value].op, old_[value].operands);
      if (!again_[value]) renamed_[value] = value;
    }
    for (Value value = forward_size_; value < old_.size(); ++value) {
      std::vector<Value> operands = old_[value].operands;
      for (Value& operand : operands) {
        if (operand == kNoValue) continue;
        const bool is_inlined = operand < forward_size_ && chooser_.is_inlined(value, operand);
        operand = is_inlined ? new_.add(old_[operand].op, {recall(old_[operand].operands[0])}) : recall(operand);
      }
      renamed_[value] = new_.add(old_[value].op, std::move(operands));
    }
    for (const Output& output : old_.outputs()) {
      new_.add_output(output.phase == 0 ? output.value : recall(output.value), output.strides, output.phase);
    }
    return std::move(new_);
  }

 private:
  // Makes the twins that are missing, in the forward order. A loop, since a stretch may be thousands of nodes deep.
  Value recall(Value wanted) {
    constexpr Value kQueued = -2;
    std::vector<Value> missing;
    const auto queue = [&](Value value) {
      if (value == kNoValue || renamed_[value] != kNoValue) return;
      renamed_[value] = kQueued;
      missing.push_back(value);
    };
    queue(wanted);
    for (size_t i = 0; i < missing.size(); ++i) {  // NOLINT(modernize-loop-convert): it grows meanwhile.
      for (const Value operand : old_[missing[i]].operands) queue(operand);
    }
    std::ranges::sort(missing);
    for (const Value value : missing) {
      std::vector<Value> operands = old_[value].operands;
      for (Value& operand : operands) operand = operand == kNoValue ? kNoValue : renamed_[operand];
      renamed_[value] = new_.add(old_[value].op, std::move(operands));
    }
    return renamed_[wanted];
  }

  const Graph& old_;
  Value forward_size_;
  Chooser chooser_;
  std::vector<bool> again_;
  Graph new_;
  std::vector<Value> renamed_;  // What the backward pass reads in place of each value.
};

}  // namespace

Graph with_recomputation(const TrainingGraph& training, const Recomputation& recomputation) {
  return Copier(training, recomputation).run();
}

}  // namespace headrace::gradients

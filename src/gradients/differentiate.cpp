#include "gradients/differentiate.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "gradients/flow.h"
#include "gradients/rules.h"
#include "graph/build.h"
#include "graph/view_chain.h"

namespace headrace::gradients {
namespace {

class Differentiator {
 public:
  Differentiator(Graph forward, std::span<const int64_t> sources, int64_t bucket_bytes)
      : result_{std::move(forward)},
        graph_(result_.graph),
        sums_(graph_.size(), kNoValue),
        bucket_bytes_(bucket_bytes) {
    result_.forward_size = graph_.size();
    const std::unordered_set<int64_t> is_source(sources.begin(), sources.end());
    for (Value value = 0; value < graph_.size(); ++value) {
      const auto* input = graph_[value].as<Input>();
      if (input != nullptr && is_source.contains(input->index)) tracker_.add_source(value);
    }
  }

  TrainingGraph run() && {
    seed_outputs();
    for (Value value = result_.forward_size; value-- > 0;) {
      join_slices(value);
      if (const auto inner = inner_outputs_.find(value); inner != inner_outputs_.end()) hand_over(value, inner->second);
      if (sums_[value] != kNoValue) step_back(value);
    }
    return std::move(result_);
  }

 private:
  struct Part {
    Slice slice;
    Value dy = kNoValue;
  };

  bool needs_gradient(Value value) { return tracker_.needs_gradient(graph_, value); }

  void seed_outputs() {
    const std::vector<Output> outputs = graph_.outputs();
    std::vector<Value> values;
    for (const Output& output : outputs) values.push_back(output.value);
    const std::vector<bool> reached = reached_from(graph_, values);
    // Reshapes and permutes only show a value, and its readers may see it through others.
    std::vector<bool> is_read(graph_.size());
    for (Value value = 0; value < graph_.size(); ++value) {
      const Node& node = graph_[value];
      if (!reached[value] || node.as<Reshape>() != nullptr || node.as<Permute>() != nullptr) continue;
      for (size_t i = 0; i < node.operands.size(); ++i) {
        if (flows(graph_, value, i)) is_read[ViewChain(graph_, node.operands[i]).source] = true;
      }
    }
    for (int64_t i = 0; i < std::ssize(outputs); ++i) {
      if (!needs_gradient(values[i])) continue;
      const Value source = ViewChain(graph_, values[i]).source;
      const bool is_inner = is_read[source] && !is_given(graph_[source].op) && inner_outputs_.emplace(source, i).second;
      if (!is_inner) accumulate(values[i], add_seed(i));
    }
  }

  Value add_seed(int64_t index) {
    const Output output = graph_.outputs()[index];
    result_.seeds.push_back({index, phase_});
    return graph_.add_input({graph_.dtype(output.value), graph_.shape(output.value), output.strides, kVectorBytes});
  }

  void add_target(const Target& target, Value gradient, Strides strides) {
    graph_.add_output(build::cast(graph_, gradient, graph_.dtype(target.value)), std::move(strides), phase_);
    result_.targets.push_back(target);
    phase_bytes_ += graph_.type(target.value).bytes();
    if (target.is_output || phase_bytes_ >= bucket_bytes_) {
      ++phase_;
      phase_bytes_ = 0;
    }
  }

  void hand_over(Value source, int64_t index) {
    const Output output = graph_.outputs()[index];
    const ViewChain chain(graph_, output.value);
    add_target({true, index, source}, chain.forward(graph_, sums_[source]), output.strides);
    sums_[source] = chain.backward(graph_, add_seed(index));
  }

  void accumulate(Value value, Value gradient) {
    Value& sum = sums_[value];
    sum =
        sum == kNoValue ? gradient : build::apply(graph_, Opcode::kAdd, {sum, gradient}, gradient_dtype(graph_, value));
  }

  // The gradients of slices that do not overlap are laid side by side, not padded and added.
  void join_slices(Value value) {
    const auto found = parts_.find(value);
    if (found == parts_.end()) return;
    std::vector<Part> waiting = std::move(found->second);
    std::ranges::stable_sort(waiting, {}, [](const Part& part) { return part.slice.start; });
    const TensorType type = graph_.type(value);
    while (!waiting.empty()) {
      const int64_t axis = waiting[0].slice.axis;
      std::vector<Value> row;
      std::vector<Part> later;
      int64_t end = 0;
      const auto fill_to = [&](int64_t start) {
        TensorType gap = type;
        gap.shape[axis] = start - end;
        if (start > end) row.push_back(build::constant(graph_, 0, gap));
      };
      for (const Part& part : waiting) {
        if (part.slice.axis != axis || part.slice.start < end) {
          later.push_back(part);
          continue;
        }
        fill_to(part.slice.start);
        row.push_back(build::cast(graph_, part.dy, type.dtype));
        end = part.slice.start + part.slice.length;
      }
      fill_to(type.shape[axis]);
      accumulate(value, build::concat(graph_, row, axis));
      waiting = std::move(later);
    }
  }

  void step_back(Value value) {
    const Node& node = graph_[value];
    if (const auto* input = node.as<Input>()) {
      const Layout& layout = input->layout;
      return add_target({false, input->index, value}, sums_[value],
                        layout.is_dense() ? layout.strides : row_major_strides(layout.shape));
    }
    if (const auto* slice = node.as<Slice>(); slice != nullptr && slice->step == 1) {
      return parts_[node.operands[0]].push_back({*slice, sums_[value]});
    }
    Visit visit{graph_, value, node.operands, sums_[value]};
    for (size_t i = 0; i < visit.operands.size(); ++i) {
      visit.wanted.push_back(flows(graph_, value, i) && needs_gradient(visit.operands[i]));
    }
    apply_rule(visit);
    for (size_t i = 0; i < visit.operands.size(); ++i) {
      if (visit.wanted[i]) accumulate(visit.operands[i], visit.gradients[i]);
    }
  }

  TrainingGraph result_;
  Graph& graph_;
  Tracker tracker_;
  std::vector<Value> sums_;  // What each forward value's readers have given it so far.
  std::unordered_map<Value, std::vector<Part>> parts_;
  std::unordered_map<Value, int64_t> inner_outputs_;
  int64_t bucket_bytes_, phase_bytes_ = 0;
  int32_t phase_ = 1;
};

}  // namespace

TrainingGraph differentiate(Graph forward, std::span<const int64_t> sources, int64_t bucket_bytes) {
  return Differentiator(std::move(forward), sources, bucket_bytes).run();
}

}  // namespace headrace::gradients

#include "split/strips.h"

#include <algorithm>
#include <map>
#include <set>

#include "graph/build.h"
#include "split/rules.h"

namespace headrace::split {
namespace {

// x again, from a kernel that can write it with any strides.
Value moved(Graph& graph, Value x) {
  const TensorType type = graph.type(x);
  if (is_float(type.dtype) && !is_compute_float(type.dtype)) return graph.add(Copy{}, {x});
  return graph.add(Elementwise{.result = type, .domain = is_float(type.dtype) ? Domain::kFloat : Domain::kInteger},
                   {x});
}

class StripWriter {
 public:
  StripWriter(const Graph& graph, const Survey& survey)
      : graph_(graph),
        survey_(survey),
        result_(graph.empty_like()),
        whole_(graph.size(), kNoValue),
        scratch_bytes_(graph.size()) {
    for (const Task& task : survey.tasks) scratch_bytes_[task.value] = task.scratch_bytes;
  }

  void write(const Stage& stage) {
    for (size_t i = stage.begin; i < stage.end; ++i) {
      const Task& task = survey_.tasks[i];
      if (stage.strips == 1) {
        whole_[task.value] = copy_node(task.value);
        continue;
      }
      if (task.needs_statistics) measure(task.value, stage);
      if (task.is_held(stage.end)) hold(task, stage);
    }
  }

  SplitGraph finish() && {
    for (const Output& output : graph_.outputs()) result_.add_output(whole(output.value), output.strides);
    return {std::move(result_), std::ssize(split_values_)};
  }

 private:
  bool is_stored(Value value) const {
    while (is_view(graph_[value].op)) value = graph_[value].operands[0];
    return is_given(graph_[value].op) || whole_[value] != kNoValue;
  }

  // Of a value that is stored.
  Value whole(Value value) {
    if (value != kNoValue && whole_[value] == kNoValue) whole_[value] = copy_node(value);
    return value == kNoValue ? kNoValue : whole_[value];
  }

  Value copy_node(Value value) {
    std::vector<Value> operands = graph_[value].operands;
    for (Value& operand : operands) operand = whole(operand);
    return result_.add(graph_[value].op, std::move(operands));
  }

  // Views of stored values are cut too, so that one that needs a copy needs it only of a strip.
  bool is_on_demand(const Read& read) const {
    if (read.value == kNoValue) return false;
    return !is_stored(read.value) || (is_view(graph_[read.value].op) && !read.cut.is_whole());
  }

  // The pieces that a strip needs, each large enough for all its readers.
  std::map<Value, Piece> pieces_for(const Read& target) const {
    std::map<Value, Piece> pieces;
    std::map<Value, Cut> wanted;
    if (is_on_demand(target)) wanted.emplace(target.value, target.cut);
    while (!wanted.empty()) {
      const auto last = wanted.extract(std::prev(wanted.end()));
      const Piece& piece = pieces.emplace(last.key(), piece_of(graph_, last.key(), last.mapped())).first->second;
      for (const Read& read : piece.reads) {
        if (!is_on_demand(read)) continue;
        Cut& cut = wanted.emplace(read.value, read.cut).first->second;
        cut = hull(cut, read.cut);
      }
    }
    return pieces;
  }

  Value compute(const Read& target) {
    const std::map<Value, Piece> pieces = pieces_for(target);
    std::map<Value, Value> parts;
    const auto fetch = [&](const Read& read) {
      if (read.value == kNoValue) return kNoValue;
      if (!is_on_demand(read)) return take(result_, whole(read.value), {}, read.cut);
      return take(result_, parts.at(read.value), pieces.at(read.value).computed, read.cut);
    };
    for (const auto& [value, piece] : pieces) {
      if (!is_view(piece.op) && !piece.computed.is_whole()) split_values_.insert(value);
      std::vector<Value> operands(piece.reads.size());
      std::ranges::transform(piece.reads, operands.begin(), fetch);
      if (const auto found = moments_.find(value); found != moments_.end()) {
        operands.push_back(take(result_, found->second, {}, piece.computed.axis == 0 ? piece.computed : Cut{}));
      }
      // A copy asks for a buffer of its own, which a strip does not need.
      const bool is_idle = std::holds_alternative<Copy>(piece.op) && !piece.computed.is_whole();
      parts[value] = is_idle ? operands[0] : result_.add(piece.op, std::move(operands));
    }
    return fetch(target);
  }

  // A pass that touches little, such as a time embedding's, is not cut.
  std::vector<Cut> strips_of(Value value, const Lines& lines, const Stage& stage) const {
    int64_t bytes = 0, scratch_bytes = 0;
    for (const auto& [needed, piece] : pieces_for({value, {}})) {
      if (!is_view(piece.op)) bytes += graph_.type(needed).bytes();
      scratch_bytes = std::max(scratch_bytes, scratch_bytes_[needed]);
    }
    return lines.strips(2 * (bytes + scratch_bytes) <= stage.working_bytes ? 1 : stage.strips);
  }

  void measure(Value norm, const Stage& stage) {
    const Node& node = graph_[norm];
    const Lines& own = survey_.lines[norm];
    const GroupMoments op{.groups = std::get<GroupNorm>(node.op).groups};
    std::vector<Value> moments;
    for (const Cut& cut : strips_of(norm, own.all.axis == 1 ? own : lines_along(node.type.shape, 1), stage)) {
      moments.push_back(result_.add(op, {compute({node.operands[GroupNorm::kX], cut})}));
    }
    moments_.emplace(norm, build::concat(result_, moments, 1));
  }

  void hold(const Task& task, const Stage& stage) {
    const std::vector<Cut> cuts = strips_of(task.value, survey_.lines[task.value], stage);
    if (cuts.front().is_whole()) {
      whole_[task.value] = compute({task.value, {}});
      return;
    }
    const bool is_copy = graph_[task.value].as<Copy>() != nullptr;
    std::vector<Value> parts;
    for (const Cut& cut : cuts) {
      const Value part = compute({task.value, cut});
      // A strip that its kernel may be unable to write in its place is moved there at once. Otherwise all the strips
      // would be kept until the last.
      const bool placed = !is_view(result_[part].op) && cut.repeats == 1 && !is_copy && !task.is_output;
      parts.push_back(placed ? part : moved(result_, part));
    }
    const Value joined = join(result_, std::move(parts), cuts.front());
    whole_[task.value] = is_copy ? result_.add(Copy{}, {joined}) : joined;
  }

  const Graph& graph_;
  const Survey& survey_;
  Graph result_;
  std::vector<Value> whole_;            // In the result, for each stored value of the graph.
  std::vector<int64_t> scratch_bytes_;  // Of each value's kernel, unsplit.
  std::map<Value, Value> moments_;      // Of all the strips of each group norm.
  std::set<Value> split_values_;
};

}  // namespace

SplitGraph write_strips(const Graph& graph, const Survey& survey, std::span<const Stage> stages) {
  StripWriter writer(graph, survey);
  for (const Stage& stage : stages) writer.write(stage);
  return std::move(writer).finish();
}

}  // namespace headrace::split

#include "split/survey.h"

#include <algorithm>
#include <map>

#include "plan/order.h"
#include "split/rules.h"

namespace headrace::split {
namespace {

// Of a recent GPU in 16 bits. It only ranks the choices, so other devices do well enough with it.
constexpr double kMultiplyAddsForEachByte = 100;
// The link to the host is some 50 times slower than the device's memory, and is crossed once each way.
constexpr double kHostCostForEachByte = 100;

int64_t multiply_adds_for_each_result(const Graph& graph, const Node& node) {
  const auto shape = [&](size_t operand) -> const Shape& { return graph.shape(node.operands[operand]); };
  if (node.as<Conv1d>() != nullptr) return element_count(shape(Conv1d::kWeight)) / node.type.shape.back();
  if (node.as<Conv2d>() != nullptr) return element_count(shape(Conv2d::kWeight)) / node.type.shape.back();
  if (node.as<Attention>() != nullptr) return 2 * shape(Attention::kKey)[1];
  const bool product =
      node.as<Linear>() != nullptr || node.as<GroupedLinear>() != nullptr || node.as<MatMul>() != nullptr;
  return product ? shape(0).back() : 0;
}

double cost_of(const Graph& graph, const Node& node) {
  const auto multiply_adds = static_cast<double>(multiply_adds_for_each_result(graph, node));
  return 2 * static_cast<double>(node.type.bytes()) +
         static_cast<double>(node.type.elements()) * multiply_adds / kMultiplyAddsForEachByte;
}

Value source_of(const Graph& graph, Value value) {
  while (is_view(graph[value].op)) value = graph[value].operands[0];
  return value;
}

Read through_views(const Graph& graph, Read read) {
  while (is_view(graph[read.value].op)) read = piece_of(graph, read.value, read.cut).reads[0];
  return read;
}

double share_of(const Graph& graph, Value value, const Cut& cut) {
  const Shape& shape = graph.shape(value);
  return static_cast<double>(element_count(cut.shape_in(shape))) / static_cast<double>(element_count(shape));
}

Cut middle_line(const Lines& lines) {
  if (lines.count == 1) return {};
  const int64_t size = lines.all.end / lines.count;
  return {lines.all.axis, lines.all.repeats, lines.count / 2 * size, (lines.count / 2 + 1) * size};
}

// A step does not say which value it computes, but the same op on the same shapes needs the same scratch.
class KernelScratch {
 public:
  explicit KernelScratch(const Plan& plan) {
    for (const Step& step : plan.steps) {
      if (step.scratch == kNoBuffer) continue;
      Key key{step.op.index(), {step.result.layout.shape}};
      for (const auto& operand : step.operands) key.second.push_back(operand ? operand->layout.shape : Shape{});
      bytes_[key] = std::max(bytes_[key], plan.buffers[step.scratch].bytes);
    }
  }

  int64_t bytes_for(const Graph& graph, const Node& node) const {
    Key key{node.op.index(), {node.type.shape}};
    for (const Value operand : node.operands)
      key.second.push_back(operand != kNoValue ? graph.shape(operand) : Shape{});
    const auto found = bytes_.find(key);
    return found != bytes_.end() ? found->second : 0;
  }

 private:
  using Key = std::pair<size_t, std::vector<Shape>>;
  std::map<Key, int64_t> bytes_;
};

}  // namespace

Survey::Survey(const Graph& graph, const Plan& whole, Stored stored) : lines(find_lines(graph)) {
  const KernelScratch scratch(whole);
  std::vector<std::optional<size_t>> task_of(graph.size());
  for (const Value value : execution_order(graph)) {
    const Node& node = graph[value];
    if (is_view(node.op) || is_given(node.op)) continue;
    Task task{.value = value,
              .last_reader = tasks.size(),
              .bytes = node.type.bytes(),
              .cost = cost_of(graph, node),
              .scratch_bytes = scratch.bytes_for(graph, node),
              .needs_statistics = node.as<GroupNorm>() != nullptr};
    for (const Value operand : node.operands) {
      if (const auto source = operand == kNoValue ? std::nullopt : task_of[source_of(graph, operand)]) {
        task.sources.push_back({*source});
        tasks[*source].last_reader = tasks.size();
      }
    }
    const Cut line = middle_line(lines[value]);
    for (const Read& read : piece_of(graph, value, line).reads) {
      if (read.value == kNoValue) continue;
      const auto [source, wanted] = through_views(graph, read);
      const std::optional<size_t> index = task_of[source];
      if (!index) continue;
      const Cut computed = piece_of(graph, source, wanted).computed;
      const bool across = lines[source].firm && !computed.is_parallel_to(lines[source].all);
      tasks[*index].pinned |= computed.is_whole() || across;
      std::ranges::find(task.sources, *index, &Task::Source::task)->halo =
          std::max(share_of(graph, source, computed) - share_of(graph, value, line), 0.0);
    }
    task_of[value] = tasks.size();
    tasks.push_back(std::move(task));
  }
  for (const Output& output : graph.outputs()) {
    if (const auto index = task_of[source_of(graph, output.value)]) {
      tasks[*index].last_reader = tasks.size();
      tasks[*index].is_output = graph.type(output.value).bytes() == tasks[*index].bytes;
    }
  }
  for (size_t i = 0; i < tasks.size(); ++i) {
    Task& task = tasks[i];
    const Node& node = graph[task.value];
    task.unsplit_bytes = task.bytes;
    for (size_t k = 0; k < node.operands.size(); ++k) {
      if (node.operands[k] == kNoValue || !may_overwrite(node.op, k)) continue;
      const auto source = task_of[source_of(graph, node.operands[k])];
      if (source && tasks[*source].last_reader == i && tasks[*source].bytes == task.bytes) task.unsplit_bytes = 0;
    }
    task.unsplit_bytes += task.scratch_bytes;
    if (stored == Stored::kOnDevice) {
      task.stored_bytes = task.is_output ? 0 : task.bytes;
      continue;
    }
    task.storing_cost = kHostCostForEachByte * static_cast<double>(task.bytes);
    for (const Task::Source& source : task.sources) task.unsplit_bytes += tasks[source.task].bytes;
  }
}

}  // namespace headrace::split

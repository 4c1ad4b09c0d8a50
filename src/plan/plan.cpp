#include "plan/plan.h"

#include <set>

#include "plan/placement.h"

namespace headrace {
namespace {

// A launch costs about 5 µs of host time. A step that writes 32 MiB keeps any GPU busy for longer than that, and a
// handful of steps gain nothing from a recording once their inputs and outputs have been copied.
constexpr int64_t kLargeStepBytes = int64_t{32} << 20;
constexpr int64_t kLeastRecordedSteps = 8;

bool is_launch_bound(const Graph& graph) {
  int64_t steps = 0;
  int64_t bytes = 0;
  for (Value value = 0; value < graph.size(); ++value) {
    if (is_view(graph[value].op) || is_given(graph[value].op)) continue;
    ++steps;
    bytes += graph.type(value).bytes();
  }
  return steps >= kLeastRecordedSteps && bytes < steps * kLargeStepBytes;
}

class StepWriter {
 public:
  StepWriter(const LaidOutGraph& laid_out, Plan& plan)
      : laid_out_(laid_out), plan_(plan), buffer_of_(laid_out.graph.size(), kNoBuffer) {
    if (!plan.number_dtypes.empty()) {
      numbers_ = add_buffer({Buffer::Kind::kNumbers, kNumberSlotBytes * std::ssize(plan.number_dtypes)});
    }
    int64_t index = 0;
    for (const Output& output : laid_out.graph.outputs()) {
      buffer_of_[output.value] =
          add_buffer({Buffer::Kind::kOutput, laid_out.graph.type(output.value).bytes(), index++});
    }
  }

  void write(Value value) {
    const Node& node = laid_out_.graph[value];
    const std::vector<Site>& sites = laid_out_.sites;
    if (is_view(node.op) || is_given(node.op)) return;
    if (const Value owner = sites[value].owner; laid_out_.graph[owner].as<Concat>() != nullptr && owner != value) {
      // The concatenation's buffer comes alive here, so parts that were kept apart can move in and free their own.
      fill_parts(owner, [&](Value part) { return part < value && laid_out_.keeps_own_buffer(part); });
    }
    if (node.as<Concat>() != nullptr) {
      fill_parts(value, [](Value /*part*/) { return true; });
    } else if (node.as<Copy>() != nullptr) {
      copy(sites[node.operands[0]], sites[value]);
    } else {
      Step step{node.op, {}, view_of(sites[value])};
      step.operands.reserve(node.operands.size());
      for (const Value operand : node.operands) {
        step.operands.push_back(operand == kNoValue ? std::nullopt : std::optional(view_of(sites[operand])));
      }
      plan_.steps.push_back(std::move(step));
    }
  }

 private:
  template <class Chooser>
  void fill_parts(Value concat, Chooser is_chosen) {
    const std::vector<Value>& parts = laid_out_.graph[concat].operands;
    const std::vector<Site> places = part_sites(laid_out_, concat);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (is_chosen(parts[i]) && filled_.emplace(concat, i).second) copy(laid_out_.sites[parts[i]], places[i]);
    }
  }

  void copy(const Site& from, const Site& to) {
    if (from.owner == to.owner && from.offset_bytes == to.offset_bytes && from.layout.coincides_with(to.layout)) return;
    plan_.steps.push_back({Copy{}, {view_of(from)}, view_of(to)});
  }

  BufferId add_buffer(const Buffer& buffer) {
    plan_.buffers.push_back(buffer);
    return static_cast<BufferId>(plan_.buffers.size() - 1);
  }

  View view_of(const Site& site) {
    const Node& owner = laid_out_.graph[site.owner];
    if (const auto* number = owner.as<Number>()) {
      View view{numbers_, number->index * kNumberSlotBytes, site.layout};
      view.layout.alignment_bytes = alignment_of(view.offset_bytes);
      return view;
    }
    BufferId& buffer = buffer_of_[site.owner];
    if (buffer == kNoBuffer) {
      const auto* input = owner.as<Input>();
      buffer = add_buffer(input == nullptr ? Buffer{Buffer::Kind::kScratch, owner.type.bytes()}
                                           : Buffer{input->stable ? Buffer::Kind::kWeight : Buffer::Kind::kInput,
                                                    input->layout.span_bytes(), input->index});
    }
    return {buffer, site.offset_bytes, site.layout};
  }

  const LaidOutGraph& laid_out_;
  Plan& plan_;
  std::vector<BufferId> buffer_of_;
  std::set<std::pair<Value, size_t>> filled_;  // Concatenations and their parts.
  BufferId numbers_ = kNoBuffer;
};

}  // namespace

Plan make_plan(const Graph& graph, const Capabilities& capabilities) {
  Plan plan{.number_dtypes = graph.number_dtypes(),
            .input_count = graph.input_count(),
            .output_count = std::ssize(graph.outputs()),
            .worth_recording = capabilities.records && is_launch_bound(graph)};
  const int64_t staged_bytes = plan.worth_recording ? kLargeStepBytes : 0;
  LaidOutGraph laid_out = lay_out(graph, staged_bytes);
  place_results(laid_out, staged_bytes);
  StepWriter writer(laid_out, plan);
  Value value = 0;
  for (const Value end : laid_out.phase_ends) {
    for (; value < end; ++value) writer.write(value);
    plan.phase_ends.push_back(plan.steps.size());
  }
  return plan;
}

void add_scratch(Plan& plan, size_t step, int64_t bytes) {
  if (bytes == 0) return;
  plan.steps[step].scratch = static_cast<BufferId>(plan.buffers.size());
  plan.buffers.push_back({Buffer::Kind::kScratch, bytes});
}

}  // namespace headrace

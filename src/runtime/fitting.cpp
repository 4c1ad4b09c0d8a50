#include "runtime/fitting.h"

#include <algorithm>

#include "plan/plan.h"

namespace headrace {
namespace {

// Weights that leave less than a quarter of the room are streamed, which costs less than strips that thin.
constexpr int64_t kRoomPerLeastArenaByte = 4;
// Blocks also hold padding, and some weights that the graph does not read.
constexpr int64_t kWeightBytesPerUnreadByte = 8;

struct GivenBytes {
  int64_t weights = 0;
  int64_t arguments = 0;  // The other inputs, and the results.
};

GivenBytes given_bytes(const Graph& graph) {
  GivenBytes bytes;
  for (Value value = 0; value < graph.size(); ++value) {
    if (const auto* input = graph[value].as<Input>()) {
      (input->stable ? bytes.weights : bytes.arguments) += input->layout.span_bytes();
    }
  }
  for (const Output& output : graph.outputs()) bytes.arguments += graph.type(output.value).bytes();
  return bytes;
}

// The arena, and the most weights that are at once between their first use and their last.
int64_t least_streamed_bytes(const Plan& plan) {
  std::vector<int64_t> reads_left(plan.buffers.size());
  const auto for_each_weight = [&](const Step& step, const auto& visit) {
    for (const auto& view : step.operands) {
      if (view && plan.buffers[view->buffer].kind == Buffer::Kind::kWeight) visit(view->buffer);
    }
  };
  for (const Step& step : plan.steps) for_each_weight(step, [&](BufferId id) { ++reads_left[id]; });
  const std::vector<int64_t> reads = reads_left;
  int64_t held_bytes = 0;
  int64_t most_bytes = 0;
  for (const Step& step : plan.steps) {
    for_each_weight(step,
                    [&](BufferId id) { held_bytes += reads_left[id]-- == reads[id] ? plan.buffers[id].bytes : 0; });
    most_bytes = std::max(most_bytes, held_bytes);
    for_each_weight(step, [&](BufferId id) {
      if (reads_left[id] != 0) return;
      held_bytes -= plan.buffers[id].bytes;
      reads_left[id] = -1;
    });
  }
  return plan.arena_bytes + most_bytes;
}

// Each strip reads the same weights again, so a split can hold more in weights than it saves in working memory.
std::unique_ptr<Executable> make_streamed(const Budget& budget, const Graph& graph, int64_t arena_limit_bytes) {
  auto split = std::make_unique<Executable>(budget.device(), graph, arena_limit_bytes, Weights::kStreamed);
  if (split->split_ops() == 0) return split;
  auto whole = std::make_unique<Executable>(budget.device(), graph, std::nullopt, Weights::kStreamed);
  return least_streamed_bytes(split->plan()) < least_streamed_bytes(whole->plan()) ? std::move(split)
                                                                                   : std::move(whole);
}

}  // namespace

std::unique_ptr<Executable> fit_to_budget(const std::shared_ptr<Tenant>& tenant, const Graph& graph) {
  const Budget& budget = *tenant->budget;
  const GivenBytes given = given_bytes(graph);
  const WeightUsage usage = budget.usage(tenant.get());
  const int64_t block_bytes = std::min(usage.device_bytes + usage.host_bytes - tenant->fixed_bytes,
                                       given.weights + given.weights / kWeightBytesPerUnreadByte);
  const int64_t room_bytes = budget.room_bytes(given.arguments);

  std::unique_ptr<Executable> executable;
  int64_t arena_limit_bytes = room_bytes - block_bytes;
  if (block_bytes == 0 || arena_limit_bytes >= room_bytes / kRoomPerLeastArenaByte) {
    executable = std::make_unique<Executable>(budget.device(), graph, arena_limit_bytes);
  } else {
    arena_limit_bytes = room_bytes / 2;
  }
  if (block_bytes > 0 && (!executable || executable->arena_bytes() > arena_limit_bytes)) {
    executable = make_streamed(budget, graph, arena_limit_bytes);
  }
  executable->keep_within(tenant);
  return executable;
}

}  // namespace headrace

#include "plan/offload.h"

#include <algorithm>
#include <array>
#include <optional>

#include "plan/absences.h"
#include "plan/overlap.h"
#include "plan/packing.h"
#include "plan/step_times.h"

namespace headrace {
namespace {

// Packing leaves gaps, and copies in flight need room, so these shares of the room are tried in turn as the most that
// may be on the device at once.
constexpr std::array kShares{1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.35};
// Once a plan fits, no smaller share than this is tried.
constexpr double kLeastShareForSpeed = 0.7;

// Gives each stay of an item on the device a buffer of its own, and joins the stays with copies that take no time.
class StayWriter {
 public:
  StayWriter(const Plan& plan, const Items& items, const Absences& chosen)
      : result_{.plan = plan}, plan_(result_.plan), item_of_(plan.buffers.size(), kNoItem) {
    for (size_t i = 0; i < items.items.size(); ++i) {
      const Item& item = items.items[i];
      states_.push_back({.item = &item, .present = item.buffer});
      if (item.block != nullptr) {
        for (const WeightBlock::Member& member : item.block->members) item_of_[member.buffer] = i;
      } else if (chosen.stays_on_host[i]) {
        plan_.buffers[item.buffer].kind = Buffer::Kind::kHost;
        result_.stored_bytes += item.bytes;
      } else {
        item_of_[item.buffer] = i;
      }
    }
    std::vector<std::vector<size_t>> leaving(plan.steps.size());
    for (const Absence& absence : chosen.absences) leaving[absence.after_step].push_back(absence.item);
    for (int64_t now = 0; now < std::ssize(plan_.steps); ++now) {
      Step& step = plan_.steps[now];
      for (std::optional<View>& operand : step.operands) {
        if (operand) redirect(*operand, now);
      }
      if (State* written = redirect(step.result, now)) written->on_host = kNoBuffer;
      for (const size_t item : leaving[now]) leave(states_[item], now);
    }
  }

  StreamedPlan finish() && { return std::move(result_); }

 private:
  static constexpr size_t kNoItem = -1;

  struct State {
    const Item* item = nullptr;
    BufferId present = kNoBuffer;
    BufferId on_host = kNoBuffer;  // A copy that is still good.
  };

  BufferId add_buffer(Buffer::Kind kind, int64_t bytes) {
    plan_.buffers.push_back({kind, bytes});
    return static_cast<BufferId>(plan_.buffers.size() - 1);
  }

  State* redirect(View& view, int64_t now) {
    if (item_of_[view.buffer] == kNoItem) return nullptr;
    State& state = states_[item_of_[view.buffer]];
    if (const WeightBlock* block = state.item->block) {
      const BlockCopy copy = copy_of_block(plan_, *block);
      if (state.present == kNoBuffer) {
        state.present = add_buffer(Buffer::Kind::kFetched, copy.bytes);
        plan_.fetches.push_back({copy.source, copy.source_offset_bytes, state.present, now, now});
        result_.streamed_bytes += copy.bytes;
      }
      const auto member = std::ranges::find(block->members, view.buffer, &WeightBlock::Member::buffer);
      view.offset_bytes += member->offset_bytes - copy.begin_bytes;
    } else if (state.present == kNoBuffer) {
      state.present = add_buffer(Buffer::Kind::kScratch, plan_.buffers[view.buffer].bytes);
      plan_.fetches.push_back({state.on_host, 0, state.present, now, now});
    }
    view.buffer = state.present;
    return &state;
  }

  void leave(State& state, int64_t now) {
    if (state.item->block == nullptr && state.on_host == kNoBuffer) {
      state.on_host = add_buffer(Buffer::Kind::kHost, plan_.buffers[state.present].bytes);
      plan_.stores.push_back({state.present, 0, state.on_host, now + 1, now + 1});
      result_.stored_bytes += plan_.buffers[state.present].bytes;
    }
    state.present = kNoBuffer;
  }

  StreamedPlan result_;
  Plan& plan_;
  std::vector<size_t> item_of_;
  std::vector<State> states_;
};

}  // namespace

StreamedPlan plan_offload(const Plan& plan, std::span<const WeightBlock> blocks, int64_t room_bytes) {
  const Items items(plan, blocks);
  const std::vector<double> times = estimate_start_times(plan);
  const auto build = [&](const Absences& chosen, std::optional<int64_t> wanted_bytes) {
    StreamedPlan built = StayWriter(plan, items, chosen).finish();
    assign_offsets(built.plan, wanted_bytes);
    if (built.plan.arena_bytes <= room_bytes) overlap_transfers(built.plan, times, room_bytes);
    assign_host_offsets(built.plan);
    built.device_bytes = built.plan.arena_bytes;
    return built;
  };

  const Absences tightest = choose_absences(items, 0);
  std::optional<StreamedPlan> best;
  for (const double share : kShares) {
    const auto capacity_bytes = static_cast<int64_t>(share * static_cast<double>(room_bytes));
    if (capacity_bytes < tightest.peak_bytes || (best && share < kLeastShareForSpeed)) break;
    StreamedPlan built = build(choose_absences(items, capacity_bytes), room_bytes);
    if (built.device_bytes > room_bytes) continue;
    if (!best || estimate_seconds(built.plan, times) < estimate_seconds(best->plan, times)) best = std::move(built);
  }
  return best ? std::move(*best) : build(tightest, std::nullopt);
}

}  // namespace headrace

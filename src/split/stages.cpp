// A shortest path through the order of execution, whose edges are the stages that fit.
#include "split/stages.h"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <limits>

namespace headrace::split {
namespace {

// These bound the time to plan, and the size of the plan.
constexpr size_t kMostTasksInStage = 64;
constexpr double kMostStrips = 128;
constexpr double kMostPiecesInStage = 8192;
// A kernel's launch and tail, in the unit of Task::cost.
constexpr double kLaunchCost = 10e6;
// Statistics take two kernels for each strip, and read it once: half the traffic of the norm itself.
constexpr double kStatisticsPieces = 2;
constexpr double kStatisticsCost = 0.5;

// For each task, what earlier ones have left for it or for later ones.
std::vector<int64_t> live_bytes_before(std::span<const Task> tasks) {
  std::vector<int64_t> live(tasks.size() + 2);
  for (size_t i = 0; i < tasks.size(); ++i) {
    live[i + 1] += live[i] + tasks[i].stored_bytes;
    live[tasks[i].last_reader + 1] -= tasks[i].stored_bytes;
  }
  return live;
}

struct Choice {
  double cost = std::numeric_limits<double>::infinity();
  Stage stage;
};

// The estimates for a stage with a fixed end, which grows backwards one task at a time.
class GrowingStage {
 public:
  GrowingStage(std::span<const Task> tasks, size_t end) : tasks_(tasks), begin_(end), end_(end) {}

  size_t begin() const { return begin_; }
  bool can_grow() const { return begin_ > 0 && end_ - begin_ < kMostTasksInStage; }

  void grow() {
    const Task& task = tasks_[--begin_];
    Demand demand = demands_[end_ - 1 - begin_];
    const bool was_live = demand.passes.any();
    if (task.is_held(end_)) {
      held_bytes_ += task.stored_bytes;
      cost_ += task.storing_cost;
      demand = {};
      demand.passes.set(pass_count_++);
    }
    const auto passes = static_cast<double>(demand.passes.count());
    pieces_ += passes;
    cost_ += passes * task.cost;
    halo_cost_ += passes * task.cost * demand.halo;
    if (task.needs_statistics) {
      demand.passes.set(pass_count_++);
      pieces_ += kStatisticsPieces;
      cost_ += kStatisticsCost * task.cost;
    }
    if (!was_live) live_bytes_ += task.bytes;
    for (const auto [source, halo] : task.sources) {
      if (end_ - 1 - source >= kMostTasksInStage || tasks_[source].is_held(end_)) continue;
      Demand& theirs = demands_[end_ - 1 - source];
      if (theirs.passes.none()) live_bytes_ += tasks_[source].bytes;
      theirs.passes |= demand.passes;
      theirs.halo = std::max(theirs.halo, demand.halo + halo);
    }
    const auto bytes = static_cast<double>(live_bytes_);
    peak_bytes_ = std::max(peak_bytes_, bytes + static_cast<double>(task.scratch_bytes));
    halo_bytes_ = std::max(halo_bytes_, bytes * demand.halo);
    live_bytes_ -= task.bytes;
  }

  // In the fewest strips that fit.
  Choice fit(int64_t room_bytes) const {
    const double strip_bytes = static_cast<double>(room_bytes - held_bytes_) - halo_bytes_;
    if (strip_bytes <= 0) return {};
    const double strips = std::max(std::ceil(peak_bytes_ / strip_bytes), 2.0);
    if (strips > kMostStrips || strips * pieces_ > kMostPiecesInStage) return {};
    return {cost_ + strips * (halo_cost_ + pieces_ * kLaunchCost),
            {begin_, end_, static_cast<int64_t>(strips), static_cast<int64_t>(peak_bytes_ / strips)}};
  }

 private:
  // What the later tasks of the stage ask of one.
  struct Demand {
    std::bitset<2 * kMostTasksInStage> passes;
    double halo = 0;
  };

  std::span<const Task> tasks_;
  size_t begin_, end_;
  std::array<Demand, kMostTasksInStage> demands_;  // From the last task backwards.
  size_t pass_count_ = 0;
  int64_t held_bytes_ = 0;
  // Of the values that are cut, as if they were not.
  int64_t live_bytes_ = 0;
  double peak_bytes_ = 0;
  // For each strip.
  double halo_bytes_ = 0, halo_cost_ = 0, pieces_ = 0;
  double cost_ = 0;
};

}  // namespace

std::optional<std::vector<Stage>> choose_stages(std::span<const Task> tasks, int64_t capacity_bytes) {
  const std::vector<int64_t> live_bytes = live_bytes_before(tasks);
  // The quickest way to have run the first so many tasks, and its last stage.
  std::vector<Choice> best(tasks.size() + 1);
  best[0].cost = 0;
  for (size_t end = 1; end <= tasks.size(); ++end) {
    const auto offer = [&](Choice choice) {
      choice.cost += best[choice.stage.begin].cost;
      if (choice.cost < best[end].cost) best[end] = choice;
    };
    const Task& last = tasks[end - 1];
    if (live_bytes[end - 1] + last.unsplit_bytes <= capacity_bytes) {
      offer({last.cost + last.storing_cost + kLaunchCost, {end - 1, end}});
    }
    for (GrowingStage stage(tasks, end); stage.can_grow();) {
      stage.grow();
      offer(stage.fit(capacity_bytes - live_bytes[stage.begin()]));
    }
  }
  if (std::isinf(best.back().cost)) return {};
  std::vector<Stage> stages;
  for (size_t end = tasks.size(); end > 0; end = stages.back().begin) stages.push_back(best[end].stage);
  std::ranges::reverse(stages);
  return stages;
}

}  // namespace headrace::split

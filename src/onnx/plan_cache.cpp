#include "onnx/plan_cache.h"

namespace headrace::onnx {
namespace {

// A plan takes about 500 bytes for each node of its graph. Each is charged a few more, so that tiny ones count too.
constexpr int64_t kMostNodes = 16384;
constexpr int64_t kNodesChargedPerPlan = 16;

bool failed(const PlanCache::Promised& plan) {
  try {
    return plan.get().executable == nullptr;
  } catch (const std::exception&) {
    return true;
  }
}

int64_t arena_bytes(const PlanCache::Promised& plan) {
  return plan.valid() && !failed(plan) ? plan.get().executable->arena_bytes() : 0;
}

}  // namespace

PlanCache::PlanCache(std::shared_ptr<Device> device, int planner_threads)
    : device_(std::move(device)), planners_(planner_threads) {}

PlanCache::Promised PlanCache::find_or_make(Graph graph, bool is_needed_at_once) {
  std::string key = graph.key();
  if (const auto found = by_key_.find(key); found != by_key_.end()) {
    const auto entry = found->second;
    // One that failed in an earlier run, perhaps for want of memory, gets another try.
    if (entry->last_run == run_ || !failed(entry->plan)) {
      entry->last_run = run_;
      entries_.splice(entries_.begin(), entries_, entry);
      return entry->plan;
    }
    forget(entry);
  }
  const int64_t nodes = graph.size() + kNodesChargedPerPlan;
  const auto task =
      std::make_shared<std::packaged_task<Plan()>>([device = device_, graph = std::move(graph)]() mutable {
        auto executable = std::make_unique<Executable>(device, std::move(graph));
        const auto steps = std::ssize(executable->kernel_names());
        return Plan{std::move(executable), steps};
      });
  entries_.push_front({std::move(key), task->get_future(), nodes, run_});
  by_key_.emplace(entries_.front().key, entries_.begin());
  nodes_ += nodes;
  ++made_;
  if (planners_.has_threads() && !is_needed_at_once) {
    planners_.add([task] { (*task)(); });
  } else {
    (*task)();
  }
  return entries_.front().plan;
}

void PlanCache::forget(std::list<Entry>::iterator entry) {
  if (arena_bytes(entry->plan) > arena_bytes(largest_)) std::swap(largest_, entry->plan);
  // Freeing a plan takes a fifth as long as making it.
  if (planners_.has_threads()) planners_.add([freed = std::move(entry->plan)] {});
  nodes_ -= entry->nodes;
  by_key_.erase(entry->key);
  entries_.erase(entry);
}

void PlanCache::forget_old() {
  while (nodes_ > kMostNodes && entries_.back().last_run != run_) forget(std::prev(entries_.end()));
}

}  // namespace headrace::onnx

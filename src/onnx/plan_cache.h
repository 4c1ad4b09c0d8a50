// The plans of a model's latest stretches, by their graphs. Weights are inputs, so layers of one build share a plan.
#pragma once

#include <future>
#include <list>
#include <unordered_map>

#include "onnx/work_queue.h"
#include "runtime/executable.h"

namespace headrace::onnx {

class PlanCache {
 public:
  struct Plan {
    std::unique_ptr<Executable> executable;
    int64_t steps = 0;
  };
  using Promised = std::shared_future<Plan>;

  PlanCache(std::shared_ptr<Device> device, int planner_threads);

  // A new plan is made on another thread, if there are any and it is not needed at once.
  Promised find_or_make(Graph graph, bool is_needed_at_once);
  void begin_run() { ++run_; }
  // Keeps the bound, but spares the current run's plans.
  void forget_old();
  int64_t made() const { return made_; }

 private:
  struct Entry {
    std::string key;
    Promised plan;
    int64_t nodes = 0;
    int64_t last_run = 0;
  };

  void forget(std::list<Entry>::iterator entry);

  std::shared_ptr<Device> device_;
  std::list<Entry> entries_;  // The latest first.
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key_;
  Promised largest_;  // Of those forgotten. Without its claim the arena would shrink, only to grow again.
  int64_t nodes_ = 0;
  int64_t run_ = 0;
  int64_t made_ = 0;
  WorkQueue planners_;
};

}  // namespace headrace::onnx

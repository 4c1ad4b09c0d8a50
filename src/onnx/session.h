// What one model keeps on its device from run to run: memory and plans.
#pragma once

#include <list>
#include <unordered_map>

#include "headrace/model.h"
#include "onnx/device_pool.h"
#include "onnx/tensor.h"
#include "runtime/executable.h"

namespace headrace::onnx {

// The part of a run between two cuts.
struct Stretch {
  Graph graph;
  std::vector<Tensor> inputs;  // By Input::index; in memory, but perhaps not yet on the device.
  std::vector<Scalar> numbers;
  std::vector<std::shared_ptr<Storage>> outputs;  // Only their sizes are set.
  bool indices_are_checked = true;
};

class Session {
 public:
  // What the caller wants of one run.
  struct Watch {
    std::function<void()> poll;
    std::vector<KernelTime>* times = nullptr;  // Gains each kernel's mean over `repeats` launches.
    int repeats = 1;
  };

  explicit Session(const ModelOptions& options);

  void begin_run(const Watch& watch) { watch_ = watch; }
  // Also after a failure.
  void end_run() noexcept { watch_ = {}; }
  void poll() const;

  // Copies those that are not on the device yet, all into one block.
  void upload(std::span<const Tensor> tensors);
  // Queues the stretch, planning it first unless the same one ran lately.
  void run(Stretch stretch);
  // Returns once the storage is on the host.
  void download(Storage& storage);
  // Waits for all that is queued, and throws what its kernels reported.
  void wait();

  ModelStatistics statistics;

 private:
  struct CachedPlan {
    std::string key;
    std::unique_ptr<Executable> executable;
    int64_t steps = 0;
  };

  static const std::byte* address_of(const Storage& storage) {
    return storage.device ? storage.device.get() : storage.host;
  }
  CachedPlan& plan_for(Graph graph);
  void forget_old_plans();

  std::shared_ptr<Device> device_;
  bool shares_memory_;  // The device reads the host's.
  DevicePool pool_;
  Watch watch_;
  bool has_queued_work_ = false;
  std::list<CachedPlan> plans_;  // The latest first.
  std::unordered_map<std::string_view, std::list<CachedPlan>::iterator> plan_by_key_;
  int64_t cached_steps_ = 0;
};

}  // namespace headrace::onnx

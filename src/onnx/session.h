// Runs one model's stretches on its device, in order.
#pragma once

#include <atomic>

#include "headrace/model.h"
#include "onnx/device_pool.h"
#include "onnx/plan_cache.h"
#include "onnx/tensor.h"

namespace headrace::onnx {

// The part of a run between two cuts.
struct Stretch {
  Graph graph;
  std::vector<Tensor> inputs;  // By Input::index; in memory, but perhaps not yet on the device.
  std::vector<Scalar> numbers;
  std::vector<std::shared_ptr<Storage>> outputs;  // Only their sizes are set.
  bool indices_are_checked = true;
};

// Found by a kernel, so it is no fault of the node that happens to be waiting.
struct DeviceIndexError : IndexError {
  using IndexError::IndexError;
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

  void begin_run(const Watch& watch);
  // Also after a failure.
  void end_run() noexcept;
  // Lets the caller cancel.
  void poll() const;

  // Copies those that are not on the device yet, all into one block.
  void upload(std::span<const Tensor> tensors);
  // Gives the outputs their memory. On a GPU, other threads plan and launch the stretch unless it is awaited.
  void run(Stretch stretch, bool is_awaited);
  // Returns when all that was queued has been launched.
  void await_launcher() const;
  // Returns when all that was queued has run.
  void wait();
  // Puts on the host a storage that has been waited for.
  void download(Storage& storage);

  ModelStatistics statistics;

 private:
  struct Upload {
    std::vector<std::byte> bytes;
    std::byte* target = nullptr;
  };

  // It holds no device memory: launches keep the order in which the pool handed that out.
  struct Job {
    std::vector<Upload> uploads;
    PlanCache::Promised plan;
    std::vector<const void*> inputs;
    std::vector<void*> outputs;
    std::vector<Scalar> numbers;
    bool indices_are_checked = true;
  };

  // Gives the tensors that lack it a place on the device, and hands over the copies that fill those.
  void place(std::span<const Tensor> tensors, const std::function<void(Upload)>& send);
  void send(const Upload& upload);
  void launch(const Job& job, const std::function<void()>& poll);
  void launch_in_background(const Job& job) noexcept;

  std::shared_ptr<Device> device_;
  bool shares_memory_;  // The device is the host: it reads the same memory, and has finished when a launch returns.
  DevicePool pool_;
  PlanCache plans_;
  Watch watch_;
  bool has_run_ = false;  // Since the last wait().
  // While this is above 0, the launcher owns `failure_`, and the statistics of kernels and the arena.
  std::atomic<int64_t> jobs_in_background_ = 0;
  std::exception_ptr failure_;
  std::atomic<bool> is_abandoned_ = false;
  WorkQueue launcher_;
};

}  // namespace headrace::onnx

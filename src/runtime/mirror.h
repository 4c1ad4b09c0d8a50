// Lets a device that the host's framework cannot address run on tensors in host memory. It keeps copies of one model's
// weights, in a budget's blocks, and carries everything else there and back on each run. One thread uses it at a time.
#pragma once

#include "graph/graph.h"
#include "runtime/budget.h"

namespace headrace {

class Mirror {
 public:
  using Addresses = std::span<const void* const>;
  struct Arguments {
    std::vector<const void*> inputs, outputs;
  };

  explicit Mirror(std::shared_ptr<Tenant> tenant) : tenant_(std::move(tenant)), device_(*tenant_->budget->device()) {}

  // What the device is to run for a graph that the other functions are given. Its 3 x 3 convolutions' weights have
  // their channels last, as a kernel would otherwise arrange on every run.
  static Graph for_device(const Graph& graph);

  // The memory of the model's tensors, each of which is copied when a graph first reads it. Other copies are dropped.
  void watch(std::span<const std::span<const std::byte>> weights);
  // For a weight that has been written to, and for one whose memory is gone.
  void mark_changed(const void* weight);
  void forget(const void* weight);
  void drop_copies();

  // What `bring` would add to the copies.
  int64_t missing_bytes(const Graph& graph, Addresses inputs);
  // The inputs that are in no watched weight, as positions and sizes in bytes.
  std::vector<std::pair<int64_t, int64_t>> loose_inputs(const Graph& graph, Addresses inputs);
  // Puts the inputs on the device, and finds places there for the outputs.
  Arguments bring(const Graph& graph, Addresses inputs);
  // Samples the weights that were last brought, and copies again those that differ or are marked. True if there were
  // any. It needs only the host, so it can overlap a run, which must then be repeated.
  bool renew_changed();
  // Waits for the run, and copies its outputs to the host.
  void fetch(std::span<void* const> outputs);

 private:
  struct Weight {
    std::span<const std::byte> memory;
    std::shared_ptr<Block> block;  // Null until it is copied.
    std::byte* copy = nullptr;
    std::optional<TensorType> turned;  // Its type, if the copy has its channels last.
    uint64_t digest = 0;
    bool has_form = false, has_changed = false;
  };

  // The weight whose copy serves an input, if any.
  Weight* weight_for(const Input& input, const void* address);
  void copy_missing();
  void upload(std::span<const std::byte> memory, const std::optional<TensorType>& turned, std::byte* to);
  void upload(Weight& weight);
  void drop_block(const std::shared_ptr<Block>& block);
  std::byte* argument_memory(int64_t bytes);

  std::shared_ptr<Tenant> tenant_;
  Device& device_;
  std::map<const std::byte*, Weight> weights_;
  bool has_all_copies_ = false;  // If known. Finding out delays a run of SDXL by a third of a millisecond.
  std::vector<Weight*> brought_;
  std::vector<std::span<const std::byte>> results_;
  std::unique_ptr<Pages> arguments_;
  int64_t argument_bytes_ = 0;
};

}  // namespace headrace

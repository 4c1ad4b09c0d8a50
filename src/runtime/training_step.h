// A forward pass and its backward pass as one plan, which runs a phase at a time.
//
// All its working memory is one block that the caller lends it from the first phase to the last, so that any number of
// forward passes can wait for their backward passes while the device's arena serves other models.
#pragma once

#include "gradients/recompute.h"
#include "runtime/executable.h"
#include "runtime/steps.h"

namespace headrace {

struct TrainingOptions {
  std::vector<int64_t> sources;  // The inputs that want a gradient.
  int64_t bucket_bytes = 0;
  // As little is computed again as keeps the lease within this. If nothing does, lease_bytes() is the least that would.
  std::optional<int64_t> lease_limit_bytes;
  bool saves_memory = false;  // The model asked for checkpointing.
};

class TrainingStep {
 public:
  TrainingStep(std::shared_ptr<Device> device, Graph forward, const TrainingOptions& options);
  ~TrainingStep();
  TrainingStep(const TrainingStep&) = delete;
  TrainingStep& operator=(const TrainingStep&) = delete;

  // Phase 0 is the forward pass; the others follow in order, each once, on the same lease. `arguments` has the forward
  // inputs and then the seeds, of which those not yet due may be null, and only this phase's outputs.
  void run(int32_t phase, std::byte* lease, const RunArguments& arguments);
  // Times each step of a phase alone. The lease and the outputs are left holding garbage.
  std::vector<StepTime> profile(int32_t phase, std::byte* lease, const RunArguments& arguments, int repeats);
  // Gives back the recordings.
  void release();

  const gradients::TrainingGraph& graph() const { return training_; }
  // For each target, whether it gets anything from these seeds.
  std::vector<bool> targets_reached_by(std::span<const int64_t> seeds) const;
  // The forward inputs that this phase or a later one reads, and that so must not change before it.
  std::vector<int64_t> inputs_read_from(int32_t phase) const;
  int64_t lease_bytes() const { return plan_.arena_bytes; }
  const gradients::Recomputation& recomputation() const { return recomputation_; }
  std::vector<std::string_view> kernel_names(int32_t phase) const;
  // How many phases have replayed a recording.
  int64_t replays() const { return replays_; }

 private:
  // The addresses with which a segment has run, and from the second time on its recording.
  struct Placement {
    std::vector<std::byte*> addresses;
    std::unique_ptr<Recording> recording;
  };

  struct Segment {
    size_t begin = 0, end = 0;
    bool recordable = false;
    std::vector<BufferId> callers_buffers;
    std::vector<Placement> placements;  // The latest first.
  };

  void prepare(const gradients::Recomputation& recomputation);
  void fit(const TrainingOptions& options);
  void cut_segments();
  size_t first_step(int32_t phase) const { return phase == 0 ? 0 : plan_.phase_ends.at(phase - 1); }
  void with_device(int32_t phase, std::byte* lease, const RunArguments& arguments, const std::function<void()>& work);
  void launch(size_t step, Queue queue) const { launch_step(plan_.steps[step], *kernels_[step], addresses_, queue); }
  const Recording* recording_of(Segment& segment, std::byte* lease);

  std::shared_ptr<Device> device_;
  gradients::TrainingGraph training_;
  gradients::Recomputation recomputation_;
  Plan plan_;
  Kernels kernels_;
  std::vector<std::vector<Segment>> segments_;  // Of each phase.
  std::vector<std::byte*> addresses_;
  bool checks_indices_ = false;
  int64_t replays_ = 0;
};

}  // namespace headrace

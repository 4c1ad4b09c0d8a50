// A graph made ready to run on one device: rewritten, planned, checked and bound to kernels.
#pragma once

#include <functional>
#include <variant>

#include "graph/graph.h"
#include "runtime/device.h"

namespace headrace {

struct Plan;
struct StreamedPlan;
class Residency;

using Scalar = std::variant<int64_t, double>;

struct RunArguments {
  std::span<const void* const> inputs;  // Device addresses, by Input::index.
  std::span<void* const> outputs;       // Device addresses that overlap no input, in the graph's order.
  std::span<const Scalar> numbers;      // By Number::index.
  Queue queue;
  // Called between kernels that are launched one by one. It may throw to cancel the run.
  std::function<void()> poll;
  // Every index is known to be in range, so the run need not wait for the device to say so.
  bool indices_are_checked = false;
};

struct StepTime {
  std::string kernel;
  std::string operands;
  double seconds = 0;
  std::string_view kind;          // "product", "convolution", "attention" or "other".
  DType dtype = DType::kFloat32;  // Of the first operand.
  int64_t flops = 0, bytes = 0;
};

// What may wait on the host. A step needs all its weights at once, so a plan that will stream them groups fewer in one.
enum class OnHost : uint8_t { kNothing, kWeights, kActivationsToo };

class Executable {
 public:
  // Splits ops as far as it must to stay within the limit. If no split does, arena_bytes() is the least limit that
  // would do, and a run throws OutOfMemoryError before any work.
  Executable(std::shared_ptr<Device> device, Graph graph, std::optional<int64_t> arena_limit_bytes = {},
             OnHost on_host = OnHost::kNothing);
  ~Executable();
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  // From now on a budget, in place of the limit, makes room for each run or refuses it.
  void keep_within(std::unique_ptr<Residency> residency);
  // It gave way to memory that was short, and there is now so much more that a new one would be quicker.
  bool is_outgrown() const;

  // Queues the work. Safe to call from several threads; runs on one device take turns.
  void run(const RunArguments& arguments);
  // Gives back the recordings and the claim on the arena. The plan stays, and the next run takes them again.
  void release();
  // Times each step alone, as the mean of `repeats` launches. The outputs are left holding garbage.
  std::vector<StepTime> profile(const RunArguments& arguments, int repeats);

  // In the order of launch.
  std::vector<std::string_view> kernel_names() const;
  // All the working memory of a run, the kernels' scratch included.
  int64_t arena_bytes() const;
  // How many ops are computed strip by strip to keep the limit.
  int64_t split_ops() const { return split_ops_; }
  // What the last run held against its budget, the weights that it fetched from the host, and the
  // activations that it wrote there.
  int64_t held_bytes() const;
  int64_t streamed_bytes() const { return streamed_bytes_; }
  int64_t stored_bytes() const { return stored_bytes_; }
  // The host memory that those take.
  int64_t host_bytes() const;
  // How many runs have replayed a recording.
  int64_t replays() const { return replays_; }
  const Plan& plan() const { return *plan_; }

 private:
  // Consecutive steps that are either all launched one by one or recorded together. Transfers start, and are
  // awaited, only between segments.
  struct Segment {
    size_t begin = 0, end = 0;
    bool recordable = false;
    std::unique_ptr<Recording> recording;
  };

  // Sets the plan and the kernels for a graph that the passes have rewritten.
  void prepare(const Graph& graph);
  void cut_segments();
  // Runs `work` with the device to itself, its buffers bound and its numbers uploaded.
  void with_device(const RunArguments& arguments, const std::function<void()>& work);
  void settle(const RunArguments& arguments);
  void bind(const RunArguments& arguments);
  void launch(size_t step, Queue queue) const;
  // True if it was replayed.
  bool run_segment(Segment& segment, const RunArguments& arguments);
  void run_segments(const RunArguments& arguments);

  std::shared_ptr<Device> device_;
  std::optional<int64_t> arena_limit_bytes_;
  int64_t split_ops_ = 0;
  std::unique_ptr<Plan> plan_;
  std::vector<std::unique_ptr<Kernel>> kernels_;
  std::vector<Segment> segments_;
  std::vector<std::byte*> addresses_;  // Of each buffer, in the current run.
  std::unique_ptr<Residency> residency_;
  std::shared_ptr<const StreamedPlan> streamed_;  // What `plan_` was last set from.
  int64_t streamed_bytes_ = 0, stored_bytes_ = 0;
  std::optional<int64_t> claimed_bytes_;
  bool checks_indices_ = false;
  int64_t runs_at_these_addresses_ = 0;
  int64_t replays_ = 0;
};

}  // namespace headrace

// The device's one ordered stream of work: command buffers that are filled, kept short, submitted and used again.
#pragma once

#include <deque>
#include <exception>

#include "backends/vulkan/driver/hazards.h"
#include "backends/vulkan/driver/pipelines.h"
#include "backends/vulkan/driver/tables.h"

namespace headrace::vulkan {

// One submission.
struct Batch {
  VkCommandBuffer commands = nullptr;
  std::vector<TablePage> pages;
  uint64_t last_use = 0;  // The timeline's value when its last run has finished.
};

// A line of workgroups.
struct Grid {
  VkPipeline pipeline = VK_NULL_HANDLE;
  // The first word is replaced by the number of the first workgroup, since a long line is dispatched in pieces.
  std::array<uint32_t, kPushBytes / 4> push{};
  std::span<const std::byte> table;
  int64_t groups = 1;
  double flops = 0;
};

struct StreamCounts {
  int64_t dispatches = 0, barriers = 0, submissions = 0;
};

class Stream {
 public:
  Stream(const Gpu& gpu, Memory& memory, const Pipelines& pipelines);
  ~Stream();

  void dispatch(Grid grid, std::span<const Access> accesses);
  void copy(Range from, const void* to);
  // Submits what is waiting, and returns the timeline's value for its end.
  uint64_t flush();
  void wait(uint64_t value);
  // Waits for everything, and lets the host see what it wrote.
  void finish();

  // The commands that `work` adds are returned instead of being submitted.
  std::vector<Batch> record(const std::function<void()>& work);
  bool is_recording() const { return recorded_ != nullptr; }
  void replay(std::vector<Batch>& batches);
  void recycle(std::vector<Batch> batches);

  const StreamCounts& counts() const { return counts_; }

 private:
  enum class Kind : uint8_t { kUnknown, kCompute, kCopy };

  VkCommandBuffer open();
  void order(Kind kind, std::span<const Access> accesses);
  void barrier(VkPipelineStageFlags from, VkPipelineStageFlags to);
  void bind_table(std::span<const std::byte> table);
  void add_work(double flops);
  void submit(Batch& batch);
  uint64_t finished();
  // After a submission or a wait has failed, nobody knows what has run, so every later call fails in the same way.
  void check_or_fail(VkResult result, std::string_view call);

  const Gpu& gpu_;
  Memory& memory_;
  VkPipelineLayout layout_;
  Tables tables_;
  Owned<VkCommandPool> pool_;
  Owned<VkSemaphore> timeline_;
  uint64_t submitted_ = 0, visible_ = 0;
  std::deque<Batch> spent_;
  std::vector<Batch>* recorded_ = nullptr;
  std::exception_ptr failure_;
  StreamCounts counts_;

  // The batch that is being filled.
  Batch batch_;
  VkPipeline bound_ = VK_NULL_HANDLE;
  uint32_t page_used_bytes_ = 0;
  double flops_ = 0;
  int commands_ = 0;

  Hazards hazards_;
  Kind last_kind_ = Kind::kUnknown;
};

}  // namespace headrace::vulkan

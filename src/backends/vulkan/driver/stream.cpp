#include "backends/vulkan/driver/stream.h"

#include <fmt/core.h>

#include <cstring>

#include "core/error.h"
#include "core/shape.h"

namespace headrace::vulkan {
namespace {

constexpr VkPipelineStageFlags kCompute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags kCopy = VK_PIPELINE_STAGE_TRANSFER_BIT;
// The device starts on these while the host writes the next.
constexpr int kMostCommandsUnsubmitted = 96;
// How far the host may run ahead.
constexpr uint64_t kMostBatchesQueued = 256;
// A byte over the bus takes as long as this many operations.
constexpr double kFlopsPerCopiedByte = 256;
// A submission is meant to last 50 ms. A software driver on a busy machine may take far longer.
constexpr int kStalledSeconds = 60, kStalledSoftwareSeconds = 1800;

VkAccessFlags access_of(VkPipelineStageFlags stages, bool reads_too) {
  VkAccessFlags access = (stages & VK_PIPELINE_STAGE_HOST_BIT) != 0 ? VK_ACCESS_HOST_READ_BIT : 0;
  if ((stages & kCompute) != 0) access |= VK_ACCESS_SHADER_WRITE_BIT | (reads_too ? VK_ACCESS_SHADER_READ_BIT : 0);
  if ((stages & kCopy) != 0) access |= VK_ACCESS_TRANSFER_WRITE_BIT | (reads_too ? VK_ACCESS_TRANSFER_READ_BIT : 0);
  return access;
}

}  // namespace

Stream::Stream(const Gpu& gpu, Memory& memory, const Pipelines& pipelines)
    : gpu_(gpu), memory_(memory), layout_(pipelines.layout()), tables_(gpu, memory, pipelines.table_layout()) {
  const VkCommandPoolCreateInfo pool{VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, nullptr,
                                     VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, gpu.adapter.queue_family};
  pool_ = gpu.make(gpu.vk.CreateCommandPool, gpu.vk.DestroyCommandPool, pool, "vkCreateCommandPool");
  const VkSemaphoreTypeCreateInfo type{VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO, nullptr,
                                       VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo timeline{VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &type};
  timeline_ = gpu.make(gpu.vk.CreateSemaphore, gpu.vk.DestroySemaphore, timeline, "vkCreateSemaphore");
}

Stream::~Stream() {
  try {
    wait(submitted_);
  } catch (const Error&) {
    // A lost device runs nothing more.
  }
}

void Stream::check_or_fail(VkResult result, std::string_view call) {
  try {
    check(result, call);
  } catch (const OutOfMemoryError& error) {
    failure_ = std::make_exception_ptr(DeviceError(
        fmt::format("The Vulkan driver dropped queued work, so start the program again. {}", error.what())));
  } catch (const Error&) {
    failure_ = std::current_exception();
  }
  if (failure_) std::rethrow_exception(failure_);
}

uint64_t Stream::finished() {
  uint64_t value = 0;
  check_or_fail(gpu_.vk.GetSemaphoreCounterValue(gpu_.device, timeline_, &value), "vkGetSemaphoreCounterValue");
  return value;
}

VkCommandBuffer Stream::open() {
  if (failure_) std::rethrow_exception(failure_);
  if (batch_.commands != nullptr) return batch_.commands;
  if (submitted_ > kMostBatchesQueued) wait(submitted_ - kMostBatchesQueued);
  Batch batch;
  if (!spent_.empty() && spent_.front().last_use <= finished()) {
    batch.commands = spent_.front().commands;
    for (const TablePage& page : spent_.front().pages) tables_.give_back(page);
    spent_.pop_front();
  } else {
    const VkCommandBufferAllocateInfo request{VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, nullptr, pool_,
                                              VK_COMMAND_BUFFER_LEVEL_PRIMARY, 1};
    check(gpu_.vk.AllocateCommandBuffers(gpu_.device, &request, &batch.commands), "vkAllocateCommandBuffers");
  }
  const VkCommandBufferBeginInfo begin{
      VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO, nullptr,
      is_recording() ? VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT : VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check(gpu_.vk.BeginCommandBuffer(batch.commands, &begin), "vkBeginCommandBuffer");
  batch_ = std::move(batch);
  bound_ = VK_NULL_HANDLE;
  flops_ = commands_ = 0;
  return batch_.commands;
}

void Stream::barrier(VkPipelineStageFlags from, VkPipelineStageFlags to) {
  const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, access_of(from, false), access_of(to, true)};
  gpu_.vk.CmdPipelineBarrier(open(), from, to, 0, 1, &memory, 0, nullptr, 0, nullptr);
  ++counts_.barriers;
}

// A barrier reaches across submissions. Those between kernels leave copies out, so a change of kind needs a full one.
void Stream::order(Kind kind, std::span<const Access> accesses) {
  open();
  const VkPipelineStageFlags stage = kind == Kind::kCompute ? kCompute : kCopy;
  if (kind != last_kind_) {
    barrier(kCompute | kCopy, stage);
    hazards_.clear();
    last_kind_ = kind;
  }
  if (hazards_.admit(accesses)) barrier(stage, stage);
}

void Stream::bind_table(std::span<const std::byte> table) {
  if (batch_.pages.empty() || page_used_bytes_ + table.size() > TablePage::kBytes) {
    batch_.pages.push_back(tables_.take());
    page_used_bytes_ = 0;
  }
  const TablePage& page = batch_.pages.back();
  std::memcpy(page.mapped + page_used_bytes_, table.data(), table.size());
  const uint32_t offset_bytes = page.offset_bytes + page_used_bytes_;
  gpu_.vk.CmdBindDescriptorSets(batch_.commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout_, 0, 1, &page.set, 1,
                                &offset_bytes);
  page_used_bytes_ += round_up(std::ssize(table), gpu_.adapter.table_alignment_bytes);
}

void Stream::add_work(double flops) {
  flops_ += flops;
  ++commands_;
  if (flops_ >= gpu_.adapter.traits.submission_flops || (!is_recording() && commands_ >= kMostCommandsUnsubmitted)) {
    flush();
  }
}

void Stream::dispatch(Grid grid, std::span<const Access> accesses) {
  const Traits& traits = gpu_.adapter.traits;
  order(Kind::kCompute, accesses);
  const double group_flops = std::max(1.0, grid.flops / static_cast<double>(grid.groups));
  // A piece with fewer workgroups than the device has cores would take no less time.
  const double fitting = std::max<double>(traits.submission_flops / group_flops, 2 * traits.units);
  const int64_t most = std::min(traits.most_groups, static_cast<int64_t>(fitting));
  const int64_t piece = ceil_div(grid.groups, ceil_div(grid.groups, most));
  for (int64_t first = 0; first < grid.groups; first += piece) {
    const int64_t groups = std::min(piece, grid.groups - first);
    VkCommandBuffer commands = open();
    if (std::exchange(bound_, grid.pipeline) != grid.pipeline) {
      gpu_.vk.CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, grid.pipeline);
    }
    if (!grid.table.empty()) bind_table(grid.table);
    grid.push[0] = static_cast<uint32_t>(first);
    gpu_.vk.CmdPushConstants(commands, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushBytes, grid.push.data());
    gpu_.vk.CmdDispatch(commands, static_cast<uint32_t>(groups), 1, 1);
    ++counts_.dispatches;
    add_work(group_flops * static_cast<double>(groups));
  }
}

void Stream::copy(Range from, const void* to) {
  const uint64_t bytes = from.end - from.begin;
  const Range target = Range::of(to, static_cast<int64_t>(bytes));
  const Allocation& source_buffer = memory_.find(from);
  const Allocation& target_buffer = memory_.find(target);
  order(Kind::kCopy, std::array{Access{from}, Access{target, true}});
  const VkBufferCopy region{source_buffer.offset_of(from.begin), target_buffer.offset_of(target.begin), bytes};
  gpu_.vk.CmdCopyBuffer(open(), source_buffer.buffer(), target_buffer.buffer(), 1, &region);
  add_work(kFlopsPerCopiedByte * static_cast<double>(bytes));
}

void Stream::submit(Batch& batch) {
  if (failure_) std::rethrow_exception(failure_);
  const uint64_t value = submitted_ + 1;
  const VkSemaphore timeline = timeline_;
  const VkTimelineSemaphoreSubmitInfo signal{.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                             .signalSemaphoreValueCount = 1,
                                             .pSignalSemaphoreValues = &value};
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .pNext = &signal,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &batch.commands,
                          .signalSemaphoreCount = 1,
                          .pSignalSemaphores = &timeline};
  check_or_fail(gpu_.vk.QueueSubmit(gpu_.queue, 1, &info, VK_NULL_HANDLE), "vkQueueSubmit");
  batch.last_use = submitted_ = value;
  ++counts_.submissions;
}

uint64_t Stream::flush() {
  if (batch_.commands == nullptr) return submitted_;
  Batch batch = std::exchange(batch_, {});
  check_or_fail(gpu_.vk.EndCommandBuffer(batch.commands), "vkEndCommandBuffer");
  if (is_recording()) {
    recorded_->push_back(std::move(batch));
  } else {
    submit(batch);
    spent_.push_back(std::move(batch));
  }
  return submitted_;
}

void Stream::wait(uint64_t value) {
  const int most_seconds = gpu_.adapter.is_software() ? kStalledSoftwareSeconds : kStalledSeconds;
  const VkSemaphore timeline = timeline_;
  const VkSemaphoreWaitInfo info{VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO, nullptr, 0, 1, &timeline, &value};
  uint64_t reached = 0;
  for (int seconds = 0; seconds < most_seconds; ++seconds) {
    if (failure_) std::rethrow_exception(failure_);
    const VkResult result = gpu_.vk.WaitSemaphores(gpu_.device, &info, 1'000'000'000);
    check_or_fail(result, "vkWaitSemaphores");
    // A driver may end the wait with success when it loses the device, and say so only here.
    const uint64_t now = finished();
    if (result == VK_SUCCESS) return;
    if (std::exchange(reached, now) != now) seconds = 0;
  }
  failure_ = std::make_exception_ptr(DeviceError(
      fmt::format("{} has finished no work for {} s, so it is taken as hung. Start the program again; if it recurs, "
                  "send the output of `headrace doctor` and of `dmesg` with a bug report.",
                  gpu_.adapter.name, most_seconds)));
  std::rethrow_exception(failure_);
}

void Stream::finish() {
  if (failure_) std::rethrow_exception(failure_);
  if (batch_.commands == nullptr && visible_ == submitted_) return;
  barrier(kCompute | kCopy, VK_PIPELINE_STAGE_HOST_BIT);
  wait(flush());
  visible_ = submitted_;
}

std::vector<Batch> Stream::record(const std::function<void()>& work) {
  flush();
  std::vector<Batch> batches;
  recorded_ = &batches;
  last_kind_ = Kind::kUnknown;
  try {
    work();
    flush();
  } catch (...) {
    recorded_ = nullptr;
    last_kind_ = Kind::kUnknown;
    if (batch_.commands != nullptr) {
      gpu_.vk.EndCommandBuffer(batch_.commands);
      batches.push_back(std::exchange(batch_, {}));
    }
    recycle(std::move(batches));
    throw;
  }
  recorded_ = nullptr;
  last_kind_ = Kind::kUnknown;
  return batches;
}

void Stream::replay(std::vector<Batch>& batches) {
  flush();
  last_kind_ = Kind::kUnknown;
  for (Batch& batch : batches) submit(batch);
}

void Stream::recycle(std::vector<Batch> batches) { std::ranges::move(batches, std::back_inserter(spent_)); }

}  // namespace headrace::vulkan

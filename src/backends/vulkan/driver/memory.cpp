#include "backends/vulkan/driver/memory.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/error.h"
#include "os/available_memory.h"
#include "runtime/backend.h"

namespace headrace::vulkan {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
constexpr VkMemoryPropertyFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
constexpr VkMemoryPropertyFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
constexpr VkMemoryPropertyFlags kMapped = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;

}  // namespace

Allocation::Allocation(Memory& owner, int64_t bytes, Use use) : owner_(owner), bytes_(bytes), use_(use) {
  const Gpu& gpu = owner.gpu_;
  const char* const where = use == Use::kDevice ? "the GPU" : "the host";
  if (bytes > owner.largest_bytes()) {
    throw OutOfMemoryError(fmt::format(
        "One buffer of {} MiB is needed on {}, but the largest that {} allows is {} MiB. Use a smaller size or batch.",
        ceil_div(bytes, kMebibyte), where, gpu.adapter.name, owner.largest_bytes() / kMebibyte));
  }
  // Some drivers would grant more, and then page it over the bus or fail a submission.
  const bool holds_tensors = use == Use::kDevice || use == Use::kHost;
  if (const int64_t free_bytes = holds_tensors ? owner.free_bytes(use) : bytes; bytes > free_bytes) {
    throw OutOfMemoryError(
        fmt::format("{} MiB more is needed on {}, but {} has only {} MiB free there. Free some, or use a smaller size.",
                    ceil_div(bytes, kMebibyte), where, gpu.adapter.name, free_bytes / kMebibyte));
  }
  const VkBufferCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .size = static_cast<VkDeviceSize>(bytes + (gpu.adapter.is_software() ? kBufferAlignmentBytes : 0)),
      .usage = VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
               VK_BUFFER_USAGE_TRANSFER_DST_BIT |
               VkBufferUsageFlags(use == Use::kTables ? VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
                                                      : VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)};
  buffer_ = gpu.make(gpu.vk.CreateBuffer, gpu.vk.DestroyBuffer, info, "vkCreateBuffer");
  VkMemoryRequirements needs;
  gpu.vk.GetBufferMemoryRequirements(gpu.device, buffer_, &needs);
  memory_ = owner.allocate(needs, use);
  check(gpu.vk.BindBufferMemory(gpu.device, buffer_, memory_, 0), "vkBindBufferMemory");
  if (use != Use::kDevice) {
    void* mapped = nullptr;
    check(gpu.vk.MapMemory(gpu.device, memory_, 0, VK_WHOLE_SIZE, 0, &mapped), "vkMapMemory");
    mapped_ = static_cast<std::byte*>(mapped);
  }
  const VkBufferDeviceAddressInfo question{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = buffer_};
  start_ = gpu.vk.GetBufferDeviceAddress(gpu.device, &question);
  // Tables are reached by their offset in the buffer.
  skipped_bytes_ = use == Use::kTables ? 0 : -start_ % kBufferAlignmentBytes;
  if (skipped_bytes_ + bytes > info.size) {
    throw DeviceError(
        fmt::format("{} gave memory that does not start on a page. Update its driver.", gpu.adapter.name));
  }
  owner.by_address_[start_] = this;
  owner.device_bytes_ += use == Use::kDevice ? bytes : 0;
}

Allocation::~Allocation() {
  owner_.by_address_.erase(start_);
  owner_.device_bytes_ -= use_ == Use::kDevice ? bytes_ : 0;
}

int64_t Memory::largest_bytes() const {
  return (gpu_.adapter.traits.largest_buffer_bytes - kBufferAlignmentBytes) / kMebibyte * kMebibyte;
}

std::vector<uint32_t> Memory::types_for(Use use, const VkPhysicalDeviceMemoryProperties& properties) const {
  // An integrated GPU's "device" heap may be a small carve-out, and its other heap is as quick.
  const VkMemoryPropertyFlags required = use != Use::kDevice ? kMapped : gpu_.adapter.is_unified() ? 0 : kLocal;
  const VkMemoryPropertyFlags wanted = use == Use::kDevice   ? kLocal
                                       : use == Use::kTables ? kLocal | kMapped
                                                             : kMapped | kCached;
  std::vector<uint32_t> types;
  for (uint32_t i = 0; i < properties.memoryTypeCount; ++i) {
    const VkMemoryPropertyFlags flags = properties.memoryTypes[i].propertyFlags;
    const bool is_ordinary = (flags & ~(kLocal | kMapped | kCached)) == 0;
    const bool takes_the_gpus = use == Use::kHost && (flags & kLocal) != 0 && !gpu_.adapter.is_unified();
    if ((flags & required) == required && is_ordinary && !takes_the_gpus) types.push_back(i);
  }
  // The lowest bit, that of being on the device, counts most.
  const auto misfit = [&](uint32_t type) {
    const VkMemoryPropertyFlags wrong = properties.memoryTypes[type].propertyFlags ^ wanted;
    return std::pair(wrong & kLocal, wrong);
  };
  std::stable_sort(types.begin(), types.end(), [&](uint32_t a, uint32_t b) { return misfit(a) < misfit(b); });
  return types;
}

Owned<VkDeviceMemory> Memory::allocate(const VkMemoryRequirements& needs, Use use) const {
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  gpu_.vk.GetPhysicalDeviceMemoryProperties2(gpu_.adapter.handle, &memory);
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  VkMemoryAllocateInfo info{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size};
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (const uint32_t type : types_for(use, memory.memoryProperties)) {
    const VkMemoryHeap& heap = memory.memoryProperties.memoryHeaps[memory.memoryProperties.memoryTypes[type].heapIndex];
    if ((needs.memoryTypeBits >> type & 1) == 0 || needs.size > heap.size) continue;
    info.memoryTypeIndex = type;
    VkDeviceMemory handle = VK_NULL_HANDLE;
    result = gpu_.vk.AllocateMemory(gpu_.device, &info, nullptr, &handle);
    if (result == VK_SUCCESS) return gpu_.own(handle, gpu_.vk.FreeMemory);
  }
  check(result,
        fmt::format("vkAllocateMemory of {} MiB on {}", ceil_div(int64_t(needs.size), kMebibyte), gpu_.adapter.name));
  throw InternalError("vkAllocateMemory neither failed nor succeeded.");
}

int64_t Memory::free_bytes(Use use) const {
  const Adapter& adapter = gpu_.adapter;
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  // Lavapipe counts the page cache as used.
  const bool has_budget = adapter.reports_budget && !adapter.is_software();
  if (has_budget) memory.pNext = &budget;
  gpu_.vk.GetPhysicalDeviceMemoryProperties2(adapter.handle, &memory);
  std::set<uint32_t> heaps;
  for (const uint32_t type : types_for(use, memory.memoryProperties)) {
    heaps.insert(memory.memoryProperties.memoryTypes[type].heapIndex);
  }
  int64_t bytes = has_budget || use != Use::kDevice ? 0 : -device_bytes_;
  for (const uint32_t heap : heaps) {
    bytes += has_budget ? int64_t(budget.heapBudget[heap]) - int64_t(budget.heapUsage[heap])
                        : int64_t(memory.memoryProperties.memoryHeaps[heap].size);
  }
  if (use == Use::kDevice) bytes = std::min(bytes, adapter.traits.memory_bytes - device_bytes_);
  // An integrated GPU's carve-out is no part of what the host counts, so there the driver's word is taken.
  if (use != Use::kDevice || adapter.is_software()) bytes = std::min(bytes, os::available_memory_bytes());
  return std::max<int64_t>(bytes, 0);
}

const Allocation& Memory::find(Range range) const {
  const auto after = by_address_.upper_bound(range.begin);
  if (after != by_address_.begin()) {
    const Allocation& found = *std::prev(after)->second;
    if (range.end <= Range::of(found.address(), found.bytes_).end) return found;
  }
  throw InternalError(fmt::format("The bytes from {:#x} to {:#x} lie in no Vulkan buffer.", range.begin, range.end));
}

}  // namespace headrace::vulkan

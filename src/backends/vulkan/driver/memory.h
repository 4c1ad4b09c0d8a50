// Buffers, known to the rest of the engine only by their device addresses.
#pragma once

#include <map>
#include <memory>

#include "backends/vulkan/driver/gpu.h"

namespace headrace::vulkan {

enum class Use : uint8_t {
  kDevice,    // Tensors.
  kHost,      // Tensors that wait on the host, and uploads. Mapped.
  kDownload,  // Mapped, and quick for the host to read.
  kTables,    // Mapped, and on the device where that can be had.
};

// Tensors' memory comes in multiples of this, which is a large page on AMD and Intel.
constexpr int64_t kPageBytes = 64 << 10;

// Bytes from `begin` up to `end`.
struct Range {
  uint64_t begin = 0, end = 0;

  static Range of(const void* address, int64_t bytes) {
    const auto begin = reinterpret_cast<uint64_t>(address);
    return {begin, begin + static_cast<uint64_t>(bytes)};
  }
  bool overlaps(const Range& other) const { return begin < other.end && other.begin < end; }
};

class Memory;

// Whoever destroys one has made sure that no queued work uses it.
class Allocation {
 public:
  Allocation(Memory& memory, int64_t bytes, Use use);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  VkBuffer buffer() const { return buffer_; }
  // A multiple of kBufferAlignmentBytes, which may lie a little after the buffer's start.
  std::byte* address() const { return reinterpret_cast<std::byte*>(start_ + skipped_bytes_); }
  std::byte* mapped() const { return mapped_ + skipped_bytes_; }
  uint64_t offset_of(uint64_t address) const { return address - start_; }

 private:
  friend class Memory;

  Memory& owner_;
  int64_t bytes_;
  Use use_;
  Owned<VkDeviceMemory> memory_;
  Owned<VkBuffer> buffer_;
  uint64_t start_ = 0, skipped_bytes_ = 0;
  std::byte* mapped_ = nullptr;
};

class Memory {
 public:
  explicit Memory(const Gpu& gpu) : gpu_(gpu) {}

  // By VK_EXT_memory_budget, which allows for other programs. Without it, what we have left of the device's heaps.
  int64_t free_bytes(Use use) const;
  int64_t largest_bytes() const;
  // The buffer that holds all of a range.
  const Allocation& find(Range range) const;

 private:
  friend class Allocation;

  // The memory types that suit a use, the best first.
  std::vector<uint32_t> types_for(Use use, const VkPhysicalDeviceMemoryProperties& properties) const;
  Owned<VkDeviceMemory> allocate(const VkMemoryRequirements& needs, Use use) const;

  const Gpu& gpu_;
  std::map<uint64_t, const Allocation*> by_address_;
  int64_t device_bytes_ = 0;
};

}  // namespace headrace::vulkan

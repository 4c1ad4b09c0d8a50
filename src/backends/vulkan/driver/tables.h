// Pages of uniform buffer, for the sizes that do not fit in push constants.
#pragma once

#include "backends/vulkan/driver/memory.h"

namespace headrace::vulkan {

struct TablePage {
  static constexpr uint32_t kBytes = 16 << 10;
  VkDescriptorSet set = VK_NULL_HANDLE;
  uint32_t offset_bytes = 0;
  std::byte* mapped = nullptr;
};

class Tables {
 public:
  Tables(const Gpu& gpu, Memory& memory, VkDescriptorSetLayout layout) : gpu_(gpu), memory_(memory), layout_(layout) {}

  TablePage take();
  void give_back(const TablePage& page) { idle_.push_back(page); }

 private:
  struct Slab {
    std::unique_ptr<Allocation> allocation;
    Owned<VkDescriptorPool> pool;
  };

  void add_slab();

  const Gpu& gpu_;
  Memory& memory_;
  VkDescriptorSetLayout layout_;
  std::vector<Slab> slabs_;
  std::vector<TablePage> idle_;
};

}  // namespace headrace::vulkan

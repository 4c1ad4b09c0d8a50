#include "backends/vulkan/driver/tables.h"

#include "backends/vulkan/driver/pipelines.h"

namespace headrace::vulkan {

TablePage Tables::take() {
  if (idle_.empty()) add_slab();
  const TablePage page = idle_.back();
  idle_.pop_back();
  return page;
}

void Tables::add_slab() {
  constexpr uint32_t kSlabBytes = 1 << 20;
  // A descriptor spans the largest table, wherever one starts.
  Slab slab{std::make_unique<Allocation>(memory_, kSlabBytes + kLargestTableBytes, Use::kTables)};
  const VkDescriptorPoolSize size{VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, 1};
  const VkDescriptorPoolCreateInfo pool{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, .maxSets = 1, .poolSizeCount = 1, .pPoolSizes = &size};
  slab.pool = gpu_.make(gpu_.vk.CreateDescriptorPool, gpu_.vk.DestroyDescriptorPool, pool, "vkCreateDescriptorPool");
  const VkDescriptorSetAllocateInfo request{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO, nullptr, slab.pool, 1,
                                            &layout_};
  VkDescriptorSet set = VK_NULL_HANDLE;
  check(gpu_.vk.AllocateDescriptorSets(gpu_.device, &request, &set), "vkAllocateDescriptorSets");
  const VkDescriptorBufferInfo buffer{slab.allocation->buffer(), 0, kLargestTableBytes};
  const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                   .dstSet = set,
                                   .descriptorCount = 1,
                                   .descriptorType = VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC,
                                   .pBufferInfo = &buffer};
  gpu_.vk.UpdateDescriptorSets(gpu_.device, 1, &write, 0, nullptr);
  for (uint32_t offset_bytes = 0; offset_bytes < kSlabBytes; offset_bytes += TablePage::kBytes) {
    idle_.push_back({set, offset_bytes, slab.allocation->mapped() + offset_bytes});
  }
  slabs_.push_back(std::move(slab));
}

}  // namespace headrace::vulkan

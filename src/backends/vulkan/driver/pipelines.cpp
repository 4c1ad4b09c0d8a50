#include "backends/vulkan/driver/pipelines.h"

#include <fmt/core.h>

#include <atomic>
#include <future>
#include <thread>

#include "backends/vulkan/driver/spirv.h"

namespace headrace::vulkan {

Pipelines::Pipelines(const Gpu& gpu) : gpu_(gpu) {
  const VkDescriptorSetLayoutBinding table{0, VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER_DYNAMIC, 1,
                                           VK_SHADER_STAGE_COMPUTE_BIT};
  const VkDescriptorSetLayoutCreateInfo set{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = 1, .pBindings = &table};
  table_layout_ =
      gpu.make(gpu.vk.CreateDescriptorSetLayout, gpu.vk.DestroyDescriptorSetLayout, set, "vkCreateDescriptorSetLayout");
  const VkDescriptorSetLayout sets = table_layout_;
  const VkPushConstantRange push{VK_SHADER_STAGE_COMPUTE_BIT, 0, kPushBytes};
  const VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .setLayoutCount = 1,
                                          .pSetLayouts = &sets,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &push};
  layout_ = gpu.make(gpu.vk.CreatePipelineLayout, gpu.vk.DestroyPipelineLayout, layout, "vkCreatePipelineLayout");
}

const std::shared_ptr<Pipeline>& Pipelines::entry(const Variant& variant) {
  std::shared_ptr<Pipeline>& pipeline = pipelines_[variant];
  if (!pipeline) pipeline = std::make_shared<Pipeline>();
  return pipeline;
}

std::shared_ptr<const Pipeline> Pipelines::find(const Variant& variant,
                                                const std::function<std::vector<Variant>()>& find_spares) {
  const std::shared_ptr<Pipeline>& pipeline = entry(variant);
  if (!std::exchange(pipeline->has_spares, true)) {
    for (const Variant& spare : find_spares()) entry(spare)->is_spare = !gpu_.adapter.is_software();
  }
  return pipeline;
}

VkPipeline Pipelines::built(const Pipeline& pipeline) {
  if (pipeline.handle != VK_NULL_HANDLE) return pipeline.handle;
  std::vector<std::pair<const Variant*, Pipeline*>> wanted;
  for (const auto& [variant, it] : pipelines_) {
    if (it->handle == VK_NULL_HANDLE && (it.use_count() > 1 || it->is_spare)) wanted.emplace_back(&variant, it.get());
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < wanted.size(); i = next++) build(*wanted[i].first, *wanted[i].second);
  };
  std::vector<std::future<void>> others;
  while (others.size() + 1 < std::min<size_t>(wanted.size(), std::thread::hardware_concurrency())) {
    others.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& other : others) other.get();
  return pipeline.handle;
}

void Pipelines::build(const Variant& variant, Pipeline& pipeline) const {
  const Adapter& adapter = gpu_.adapter;
  const std::vector<uint32_t> code = shader_code(variant.shader, adapter);
  const VkShaderModuleCreateInfo source{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                        .codeSize = code.size() * sizeof(uint32_t),
                                        .pCode = code.data()};
  const auto module =
      gpu_.make(gpu_.vk.CreateShaderModule, gpu_.vk.DestroyShaderModule, source, "vkCreateShaderModule");
  std::vector<uint32_t> values{variant.threads, static_cast<uint32_t>(adapter.traits.lanes)};
  values.insert(values.end(), variant.constants.begin(), variant.constants.end());
  std::vector<VkSpecializationMapEntry> entries;
  for (uint32_t id = 0; id < values.size(); ++id) entries.push_back({id, id * 4, 4});
  const VkSpecializationInfo constants{static_cast<uint32_t>(entries.size()), entries.data(), entries.size() * 4,
                                       values.data()};
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo lanes{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = static_cast<uint32_t>(adapter.traits.lanes)};
  const VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                         .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                   .pNext = adapter.least_lanes < adapter.most_lanes ? &lanes : nullptr,
                                                   .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                                                   .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                   .module = module,
                                                   .pName = "main",
                                                   .pSpecializationInfo = &constants},
                                         .layout = layout_};
  VkPipeline handle = VK_NULL_HANDLE;
  check(gpu_.vk.CreateComputePipelines(gpu_.device, VK_NULL_HANDLE, 1, &info, nullptr, &handle),
        fmt::format("vkCreateComputePipelines for the shader {}", variant.shader));
  pipeline.handle = gpu_.own(handle, gpu_.vk.DestroyPipeline);
}

}  // namespace headrace::vulkan

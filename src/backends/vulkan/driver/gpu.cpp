#include "backends/vulkan/driver/gpu.h"

#include "backends/vulkan/driver/cooperative_matrix.h"

namespace headrace::vulkan {

Gpu::Gpu(const Api& api, Adapter chosen) : vk(api), adapter(std::move(chosen)) {
  Features features;
  for (const auto& [name, wanted] : features.required()) *wanted = VK_TRUE;
  features.all.features.shaderFloat64 = adapter.traits.has_float64;
  std::vector<const char*> extensions;
  if (adapter.reports_budget) extensions.push_back(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  BFloat16Features bfloat16{.type = VK_TRUE, .cooperative_matrix = VK_TRUE};
  MatrixFeatures matrix{.cooperative_matrix = VK_TRUE};
  if (adapter.traits.matrix) {
    extensions.push_back(kMatrixExtension);
    features.v12.vulkanMemoryModel = VK_TRUE;
    features.v13.pNext = &matrix;
  }
  if (adapter.traits.matrix && adapter.traits.matrix->takes_bfloat16) {
    extensions.push_back(kBFloat16Extension);
    matrix.pNext = &bfloat16;
  }
  const float priority = 0.5F;
  const VkDeviceQueueCreateInfo queues{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                       .queueFamilyIndex = adapter.queue_family,
                                       .queueCount = 1,
                                       .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features.all,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queues,
                                .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data()};
  VkDevice handle = nullptr;
  check(vk.CreateDevice(adapter.handle, &info, nullptr, &handle), "vkCreateDevice");
  device = {handle, [destroy = vk.DestroyDevice](VkDevice it) { destroy(it, nullptr); }};
  vk.GetDeviceQueue(device, adapter.queue_family, 0, &queue);
}

}  // namespace headrace::vulkan

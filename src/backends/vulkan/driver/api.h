// Vulkan's functions, from a loader that is opened at run time.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <functional>
#include <string_view>
#include <utility>

// clang-format off
#define HEADRACE_VULKAN_FUNCTIONS(X) \
  X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) X(GetPhysicalDeviceProperties) \
  X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) \
  X(GetPhysicalDeviceQueueFamilyProperties) X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(QueueSubmit) \
  X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) \
  X(MapMemory) X(GetBufferDeviceAddress) X(CreateSemaphore) X(DestroySemaphore) X(WaitSemaphores) \
  X(GetSemaphoreCounterValue) X(CreateShaderModule) X(DestroyShaderModule) X(CreateComputePipelines) \
  X(DestroyPipeline) X(CreatePipelineLayout) X(DestroyPipelineLayout) X(CreateDescriptorSetLayout) \
  X(DestroyDescriptorSetLayout) X(CreateDescriptorPool) X(DestroyDescriptorPool) X(AllocateDescriptorSets) \
  X(UpdateDescriptorSets) X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) X(BeginCommandBuffer) \
  X(EndCommandBuffer) X(CmdBindPipeline) X(CmdBindDescriptorSets) X(CmdPushConstants) X(CmdDispatch) \
  X(CmdPipelineBarrier) X(CmdCopyBuffer)
// clang-format on

namespace headrace::vulkan {

struct Api {
  VkInstance instance = nullptr;
  PFN_vkGetInstanceProcAddr GetInstanceProcAddr = nullptr;
#define HEADRACE_DECLARE(name) PFN_vk##name name = nullptr;
  HEADRACE_VULKAN_FUNCTIONS(HEADRACE_DECLARE)
#undef HEADRACE_DECLARE
};

// The process's one instance. Throws DeviceError, with the remedy, if there is no loader or no driver.
const Api& load_api();

// Throws OutOfMemoryError or DeviceError, naming the call and its result, unless it succeeded.
void check(VkResult result, std::string_view call);

// The owner of a handle.
template <class Handle>
class Owned {
 public:
  Owned() = default;
  Owned(Handle handle, std::function<void(Handle)> destroy) : handle_(handle), destroy_(std::move(destroy)) {}
  Owned(Owned&& other) noexcept { *this = std::move(other); }
  Owned& operator=(Owned&& other) noexcept {
    std::swap(handle_, other.handle_);
    std::swap(destroy_, other.destroy_);
    return *this;
  }
  ~Owned() {
    if (destroy_) destroy_(handle_);
  }
  operator Handle() const { return handle_; }

 private:
  Handle handle_{};
  std::function<void(Handle)> destroy_;
};

}  // namespace headrace::vulkan

// The machine's Vulkan devices, before any is opened: what each can do, or why it cannot be used.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "backends/vulkan/driver/api.h"
#include "backends/vulkan/traits.h"

namespace headrace::vulkan {

// The features that the shaders use, chained for vkGetPhysicalDeviceFeatures2 and vkCreateDevice.
struct Features {
  VkPhysicalDeviceVulkan13Features v13{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES, .pNext = &v13};
  VkPhysicalDeviceVulkan11Features v11{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES, .pNext = &v12};
  VkPhysicalDeviceFeatures2 all{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = &v11};

  Features() = default;
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;
  std::vector<std::pair<const char*, VkBool32*>> required();
};

// For 16, 32 and 64 bits.
using FloatWidths = std::array<bool, 3>;

struct Adapter {
  VkPhysicalDevice handle = nullptr;
  std::string name, driver;
  std::string pci_address;  // "0000:03:00", if the driver tells.
  std::string obstacle;     // Why it cannot be used, if so.
  VkPhysicalDeviceType type = VK_PHYSICAL_DEVICE_TYPE_OTHER;
  uint32_t vendor = 0;
  int64_t memory_bytes = 0;
  Traits traits;
  int least_lanes = 0, most_lanes = 0;
  uint32_t queue_family = 0;
  int64_t table_alignment_bytes = 256;
  bool reports_budget = false;
  // Which float controls to ask for. Without them a compiler may drop NaNs, and round to float16 towards zero.
  FloatWidths keeps_nan{}, rounds_to_even{}, keeps_subnormals{};

  bool is_software() const { return type == VK_PHYSICAL_DEVICE_TYPE_CPU; }
  // Its memory is the host's.
  bool is_unified() const { return is_software() || type == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU; }
};

// The best first: usable before unusable, then discrete, integrated and software, then by memory.
std::vector<Adapter> list_adapters(const Api& api);

}  // namespace headrace::vulkan

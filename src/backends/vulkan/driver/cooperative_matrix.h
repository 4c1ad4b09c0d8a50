// The structures of VK_KHR_cooperative_matrix and VK_KHR_shader_bfloat16, which Debian 12's headers lack.
#pragma once

#include "backends/vulkan/driver/api.h"

namespace headrace::vulkan {

constexpr const char* kMatrixExtension = "VK_KHR_cooperative_matrix";
constexpr const char* kBFloat16Extension = "VK_KHR_shader_bfloat16";

struct MatrixFeatures {
  VkStructureType sType = static_cast<VkStructureType>(1000506000);
  void* pNext = nullptr;
  VkBool32 cooperative_matrix = VK_FALSE, robust_buffer_access = VK_FALSE;
};

struct BFloat16Features {
  VkStructureType sType = static_cast<VkStructureType>(1000141000);
  void* pNext = nullptr;
  VkBool32 type = VK_FALSE, dot_product = VK_FALSE, cooperative_matrix = VK_FALSE;
};

struct MatrixProperties {
  static constexpr int32_t kFloat16 = 0, kFloat32 = 1, kBFloat16 = 1000141000, kSubgroupScope = 3;
  VkStructureType sType = static_cast<VkStructureType>(1000506001);
  void* pNext = nullptr;
  uint32_t rows = 0, columns = 0, depth = 0;
  int32_t a_type = 0, b_type = 0, c_type = 0, result_type = 0;
  VkBool32 saturates = VK_FALSE;
  int32_t scope = 0;
};

using ListMatrixProperties = VkResult(VKAPI_PTR*)(VkPhysicalDevice, uint32_t*, MatrixProperties*);

#ifdef VK_KHR_cooperative_matrix
static_assert(sizeof(MatrixFeatures) == sizeof(VkPhysicalDeviceCooperativeMatrixFeaturesKHR));
static_assert(sizeof(MatrixProperties) == sizeof(VkCooperativeMatrixPropertiesKHR));
#endif

}  // namespace headrace::vulkan

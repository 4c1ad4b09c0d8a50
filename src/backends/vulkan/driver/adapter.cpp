#include "backends/vulkan/driver/adapter.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "backends/vulkan/driver/cooperative_matrix.h"
#include "backends/vulkan/driver/spirv.h"

namespace headrace::vulkan {
namespace {

constexpr uint32_t kAmd = 0x1002, kIntel = 0x8086;
constexpr VkSubgroupFeatureFlags kSubgroupOperations = VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_VOTE_BIT |
                                                       VK_SUBGROUP_FEATURE_ARITHMETIC_BIT |
                                                       VK_SUBGROUP_FEATURE_SHUFFLE_BIT;

// Calls one of Vulkan's listing functions for the count, and then for the items.
template <class Item, class List>
std::vector<Item> listed(const List& list) {
  uint32_t count = 0;
  list(&count, nullptr);
  std::vector<Item> items(count);
  list(&count, items.data());
  items.resize(count);
  return items;
}

struct Properties {
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceVulkan13Properties v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDevicePCIBusInfoPropertiesEXT pci{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT};
  VkPhysicalDeviceShaderCoreProperties2AMD amd{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};

  Properties(const Api& api, VkPhysicalDevice device, const std::set<std::string>& extensions) {
    const auto chain = [&](auto& link) { link.pNext = std::exchange(all.pNext, &link); };
    chain(v11);
    chain(v12);
    chain(v13);
    if (extensions.contains(VK_EXT_PCI_BUS_INFO_EXTENSION_NAME)) chain(pci);
    if (extensions.contains(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) chain(amd);
    if (extensions.contains(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(nvidia);
    api.GetPhysicalDeviceProperties2(device, &all);
  }
};

// The largest shape whose sums may be float32.
std::optional<MatrixShape> choose_matrix(const Api& api, VkPhysicalDevice device, bool has_bfloat16) {
  const auto list = reinterpret_cast<ListMatrixProperties>(
      api.GetInstanceProcAddr(api.instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  if (list == nullptr) return {};
  std::set<std::tuple<uint32_t, uint32_t, uint32_t>> wide, narrow, of_bfloat16;
  for (const auto& it : listed<MatrixProperties>([&](auto... rest) { list(device, rest...); })) {
    const auto is_usual = [](uint32_t size) { return size == 8 || size == 16; };
    if (it.a_type != it.b_type || it.c_type != it.result_type || it.scope != it.kSubgroupScope || !is_usual(it.rows) ||
        !is_usual(it.columns) || !is_usual(it.depth)) {
      continue;
    }
    if (it.a_type == it.kBFloat16 && it.c_type == it.kFloat32) of_bfloat16.emplace(it.rows, it.columns, it.depth);
    if (it.a_type != it.kFloat16) continue;
    if (it.c_type == it.kFloat32) wide.emplace(it.rows, it.columns, it.depth);
    if (it.c_type == it.kFloat16) narrow.emplace(it.rows, it.columns, it.depth);
  }
  if (wide.empty()) return {};
  const auto [rows, columns, depth] = *wide.rbegin();
  return MatrixShape{int(rows), int(columns), int(depth), narrow.contains(*wide.rbegin()),
                     has_bfloat16 && of_bfloat16.contains(*wide.rbegin())};
}

// A family without graphics runs beside the desktop's drawing rather than in its way. That is sure only on AMD.
std::optional<uint32_t> choose_queue_family(const Api& api, const Adapter& adapter) {
  const auto families = listed<VkQueueFamilyProperties>(
      [&](auto... rest) { api.GetPhysicalDeviceQueueFamilyProperties(adapter.handle, rest...); });
  std::optional<uint32_t> best;
  for (uint32_t i = 0; i < families.size(); ++i) {
    if ((families[i].queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    if (!best || (adapter.vendor == kAmd && (families[i].queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0)) best = i;
  }
  return best;
}

int64_t device_memory_bytes(const Api& api, const Adapter& adapter) {
  VkPhysicalDeviceMemoryProperties2 memory{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  api.GetPhysicalDeviceMemoryProperties2(adapter.handle, &memory);
  int64_t bytes = 0;
  for (uint32_t i = 0; i < memory.memoryProperties.memoryHeapCount; ++i) {
    const VkMemoryHeap& heap = memory.memoryProperties.memoryHeaps[i];
    if (adapter.is_unified() || (heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) != 0) bytes += int64_t(heap.size);
  }
  return bytes;
}

// Only float16 needs the control, but some devices must have it on for other widths too: ANV rounds all alike, and
// RADV treats float16 and float64 alike.
FloatWidths for_float16(std::array<VkBool32, 3> offered, VkShaderFloatControlsIndependence independence) {
  const bool ties_32 = independence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE;
  const bool ties_64 = independence != VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL;
  if (offered[0] == 0 || (ties_32 && offered[1] == 0)) return {};
  return {true, ties_32, ties_64 && offered[2] != 0};
}

void read_properties(const Properties& properties, Adapter& adapter) {
  const auto& [all, v11, v12, v13, pci, amd, nvidia] = properties;
  const VkPhysicalDeviceLimits& limits = all.properties.limits;
  adapter.driver = fmt::format("{} {}", v12.driverName, v12.driverInfo);
  if (pci.pciBus != 0 || pci.pciDevice != 0) {
    adapter.pci_address = fmt::format("{:04x}:{:02x}:{:02x}", pci.pciDomain, pci.pciBus, pci.pciDevice);
  }
  const bool chooses_lanes = (v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
  adapter.least_lanes = std::max<int>(8, int(chooses_lanes ? v13.minSubgroupSize : v11.subgroupSize));
  adapter.most_lanes = std::min<int>(64, int(chooses_lanes ? v13.maxSubgroupSize : v11.subgroupSize));
  adapter.table_alignment_bytes = std::max<int64_t>(16, int64_t(limits.minUniformBufferOffsetAlignment));
  adapter.keeps_nan = {v12.shaderSignedZeroInfNanPreserveFloat16 != 0, v12.shaderSignedZeroInfNanPreserveFloat32 != 0,
                       v12.shaderSignedZeroInfNanPreserveFloat64 != 0};
  adapter.rounds_to_even = for_float16(
      {v12.shaderRoundingModeRTEFloat16, v12.shaderRoundingModeRTEFloat32, v12.shaderRoundingModeRTEFloat64},
      v12.roundingModeIndependence);
  adapter.keeps_subnormals =
      for_float16({v12.shaderDenormPreserveFloat16, v12.shaderDenormPreserveFloat32, v12.shaderDenormPreserveFloat64},
                  v12.denormBehaviorIndependence);

  Traits& traits = adapter.traits;
  // Intel's threads have the same registers however many lanes share them, so there fewer lanes hold larger tiles.
  traits.lanes = std::min(std::max(adapter.vendor == kIntel ? 8 : 32, adapter.least_lanes), adapter.most_lanes);
  // A lane has 255 registers on NVIDIA. It has 256 on AMD, where RDNA3 keeps each operand of a matrix product twice.
  traits.accumulators = adapter.vendor == kIntel ? 32 : adapter.vendor == kAmd ? 64 : 128;
  traits.units = static_cast<int>(std::max(amd.activeComputeUnitCount, nvidia.shaderSMCount));
  if (traits.units == 0) traits.units = adapter.is_unified() ? 8 : 24;
  traits.shared_bytes = limits.maxComputeSharedMemorySize;
  traits.most_threads = std::min<int64_t>({limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0],
                                           chooses_lanes ? int64_t{v13.maxComputeWorkgroupSubgroups} * traits.lanes
                                                         : limits.maxComputeWorkGroupInvocations});
  traits.most_groups = limits.maxComputeWorkGroupCount[0];
  traits.largest_buffer_bytes =
      static_cast<int64_t>(std::min<uint64_t>({v11.maxMemoryAllocationSize, v13.maxBufferSize, uint64_t{1} << 48}));
  // About 50 ms at the 100 GFLOP/s that a core reaches without matrix units. Desktops reset a GPU after 0.6 to 10 s.
  traits.submission_flops = 5e9 * traits.units;
}

void examine(const Api& api, Adapter& adapter) {
  std::set<std::string> extensions;
  for (const auto& extension : listed<VkExtensionProperties>(
           [&](auto... rest) { api.EnumerateDeviceExtensionProperties(adapter.handle, nullptr, rest...); })) {
    extensions.insert(extension.extensionName);
  }
  const Properties properties(api, adapter.handle, extensions);
  read_properties(properties, adapter);
  adapter.memory_bytes = device_memory_bytes(api, adapter);
  adapter.reports_budget = extensions.contains(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);

  Features features;
  MatrixFeatures matrix;
  BFloat16Features bfloat16;
  if (extensions.contains(kBFloat16Extension) && has_shader("product_bfloat_matrix")) matrix.pNext = &bfloat16;
  if (extensions.contains(kMatrixExtension)) features.v13.pNext = &matrix;
  api.GetPhysicalDeviceFeatures2(adapter.handle, &features.all);
  adapter.traits.has_float64 = features.all.features.shaderFloat64;
  if (matrix.cooperative_matrix && features.v12.vulkanMemoryModel && has_shader("product_matrix")) {
    // Lavapipe takes many minutes to compile a larger part.
    if (adapter.is_software()) adapter.traits.accumulators = 32;
    adapter.traits.matrix = choose_matrix(api, adapter.handle, bfloat16.type && bfloat16.cooperative_matrix);
  }

  std::string lacking;
  const auto require = [&](bool present, std::string_view what) {
    if (!present) lacking.append(lacking.empty() ? "" : ", ").append(what);
  };
  for (const auto& [name, present] : features.required()) require(*present, name);
  const std::optional<uint32_t> family = choose_queue_family(api, adapter);
  adapter.queue_family = family.value_or(0);
  require(family.has_value(), "a compute queue");
  require((properties.v11.subgroupSupportedOperations & kSubgroupOperations) == kSubgroupOperations,
          "subgroup votes, arithmetic and shuffles");
  require(adapter.least_lanes <= adapter.most_lanes, "subgroups of 8 to 64 lanes");
  require(adapter.traits.shared_bytes >= 32 << 10, "32 KiB of shared memory");
  require(adapter.traits.most_threads >= 256, "workgroups of 256 threads");
  if (!lacking.empty()) adapter.obstacle = "it lacks " + lacking;
}

}  // namespace

std::vector<std::pair<const char*, VkBool32*>> Features::required() {
  return {{"shaderInt64", &all.features.shaderInt64},
          {"shaderInt16", &all.features.shaderInt16},
          {"storageBuffer16BitAccess", &v11.storageBuffer16BitAccess},
          {"storageBuffer8BitAccess", &v12.storageBuffer8BitAccess},
          {"shaderFloat16", &v12.shaderFloat16},
          {"shaderInt8", &v12.shaderInt8},
          {"scalarBlockLayout", &v12.scalarBlockLayout},
          {"uniformBufferStandardLayout", &v12.uniformBufferStandardLayout},
          {"shaderSubgroupExtendedTypes", &v12.shaderSubgroupExtendedTypes},
          {"timelineSemaphore", &v12.timelineSemaphore},
          {"bufferDeviceAddress", &v12.bufferDeviceAddress},
          {"subgroupSizeControl", &v13.subgroupSizeControl},
          {"computeFullSubgroups", &v13.computeFullSubgroups},
          {"maintenance4", &v13.maintenance4}};
}

std::vector<Adapter> list_adapters(const Api& api) {
  std::vector<Adapter> adapters;
  for (VkPhysicalDevice handle :
       listed<VkPhysicalDevice>([&](auto... rest) { api.EnumeratePhysicalDevices(api.instance, rest...); })) {
    VkPhysicalDeviceProperties basics;
    api.GetPhysicalDeviceProperties(handle, &basics);
    Adapter& adapter = adapters.emplace_back(
        Adapter{.handle = handle, .name = basics.deviceName, .type = basics.deviceType, .vendor = basics.vendorID});
    if (basics.apiVersion >= VK_API_VERSION_1_3) {
      examine(api, adapter);
    } else {
      adapter.obstacle = fmt::format("its driver has Vulkan 1.{}, not 1.3", VK_API_VERSION_MINOR(basics.apiVersion));
    }
  }
  const auto rank = [](const Adapter& it) {
    return std::tuple(!it.obstacle.empty(), it.is_software(), it.is_unified(), -it.memory_bytes);
  };
  std::stable_sort(adapters.begin(), adapters.end(), [&](const auto& a, const auto& b) { return rank(a) < rank(b); });
  return adapters;
}

}  // namespace headrace::vulkan

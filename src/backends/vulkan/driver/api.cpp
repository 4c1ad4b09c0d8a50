#include "backends/vulkan/driver/api.h"

#include <fmt/core.h>

#include "core/error.h"
#include "os/library.h"

namespace headrace::vulkan {
namespace {

constexpr std::string_view kRemedy =
    "Install the loader and your GPU's driver; for AMD and Intel on Debian or Ubuntu: sudo apt-get install libvulkan1 "
    "mesa-vulkan-drivers";

std::string name_of(VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_HOST_MEMORY: return "VK_ERROR_OUT_OF_HOST_MEMORY";
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: return "VK_ERROR_OUT_OF_DEVICE_MEMORY";
    case VK_ERROR_INITIALIZATION_FAILED: return "VK_ERROR_INITIALIZATION_FAILED";
    case VK_ERROR_DEVICE_LOST: return "VK_ERROR_DEVICE_LOST";
    case VK_ERROR_MEMORY_MAP_FAILED: return "VK_ERROR_MEMORY_MAP_FAILED";
    case VK_ERROR_FEATURE_NOT_PRESENT: return "VK_ERROR_FEATURE_NOT_PRESENT";
    case VK_ERROR_INCOMPATIBLE_DRIVER: return "VK_ERROR_INCOMPATIBLE_DRIVER";
    case VK_ERROR_TOO_MANY_OBJECTS: return "VK_ERROR_TOO_MANY_OBJECTS";
    default: return fmt::format("VkResult {}", static_cast<int>(result));
  }
}

Api open_loader() {
  const os::Library library = os::Library::load("libvulkan.so.1");
  if (!library) throw DeviceError(fmt::format("There is no Vulkan loader ({}). {}", os::load_failure(), kRemedy));
  Api api;
  api.GetInstanceProcAddr = reinterpret_cast<PFN_vkGetInstanceProcAddr>(library.find("vkGetInstanceProcAddr"));
  const auto find = [&](const char* name) {
    const PFN_vkVoidFunction function = api.GetInstanceProcAddr ? api.GetInstanceProcAddr(api.instance, name) : nullptr;
    if (!function) throw DeviceError(fmt::format("The Vulkan loader is too old: it lacks {}. {}", name, kRemedy));
    return function;
  };
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "Headrace", .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  const VkResult result =
      reinterpret_cast<PFN_vkCreateInstance>(find("vkCreateInstance"))(&info, nullptr, &api.instance);
  if (result != VK_SUCCESS) {
    throw DeviceError(fmt::format("There is no working Vulkan driver ({}). {}", name_of(result), kRemedy));
  }
#define HEADRACE_FIND(name) api.name = reinterpret_cast<PFN_vk##name>(find("vk" #name));
  HEADRACE_VULKAN_FUNCTIONS(HEADRACE_FIND)
#undef HEADRACE_FIND
  return api;
}

}  // namespace

const Api& load_api() {
  static const Api api = open_loader();
  return api;
}

void check(VkResult result, std::string_view call) {
  if (result >= VK_SUCCESS) return;
  if (result == VK_ERROR_DEVICE_LOST) {
    throw DeviceError(fmt::format(
        "The Vulkan device was lost ({} gave VK_ERROR_DEVICE_LOST): its driver has reset it. Start the program again; "
        "if it recurs, send the output of `headrace doctor` and of `dmesg` with a bug report.",
        call));
  }
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY || result == VK_ERROR_OUT_OF_DEVICE_MEMORY) {
    throw OutOfMemoryError(fmt::format("{} gave {}. Free some memory, or use a smaller size.", call, name_of(result)));
  }
  throw DeviceError(fmt::format("{} gave {}. Update the GPU's driver, or use device=\"cpu\".", call, name_of(result)));
}

}  // namespace headrace::vulkan

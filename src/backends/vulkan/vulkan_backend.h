// The Vulkan back end.
#pragma once

#include <memory>
#include <vector>

#include "backends/device_list.h"
#include "runtime/pager.h"

namespace headrace {
namespace vulkan {
struct Api;
class Context;
}  // namespace vulkan

std::vector<DeviceInfo> describe_vulkan_adapters();

// `limits` is text for vulkan::force_limits, applied after that of HEADRACE_VULKAN_LIMITS. Tests may pass functions of
// their own in place of the driver's.
std::shared_ptr<vulkan::Context> open_vulkan(int index, std::string_view limits = {}, const vulkan::Api* api = nullptr);
std::unique_ptr<Backend> make_vulkan_backend(std::shared_ptr<vulkan::Context> context);
std::unique_ptr<Pager> make_vulkan_pager(std::shared_ptr<vulkan::Context> context);

}  // namespace headrace

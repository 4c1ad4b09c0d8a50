#include "backends/registry.h"

#include <fmt/core.h>

#include <charconv>
#include <map>

#include "backends/device_list.h"
#include "core/error.h"

#ifdef HEADRACE_WITH_CPU
#include "backends/cpu/cpu_backend.h"
#endif
#ifdef HEADRACE_WITH_CUDA
#include "backends/cuda/cuda_backend.h"
#include "backends/cuda/pager.h"
#endif
#ifdef HEADRACE_WITH_VULKAN
#include "backends/vulkan/vulkan_backend.h"
#endif

namespace headrace {
namespace {

[[maybe_unused]] constexpr const char* kNoVulkan =
    "This build of Headrace has no Vulkan back end. Install glslang and Vulkan's headers (on Debian or Ubuntu: sudo "
    "apt-get install glslang-tools libvulkan-dev), and build it again.";

using DeviceId = std::pair<std::string, int>;

DeviceId parse(const std::string& name) {
  const size_t colon = name.find(':');
  if (colon == std::string::npos) return {name, 0};
  int index = -1;
  const char* end = name.data() + name.size();
  if (std::from_chars(name.data() + colon + 1, end, index).ptr != end || index < 0) {
    throw DeviceError(fmt::format(R"("{}" is not a device. Write the number after the colon, as in "cuda:0".)", name));
  }
  return {name.substr(0, colon), index};
}

std::shared_ptr<Device> make_device(const DeviceId& id) {
  if (id.first == "cpu") {
#ifdef HEADRACE_WITH_CPU
    return std::make_shared<Device>(make_cpu_backend());
#else
    throw DeviceError("This build of Headrace has no CPU back end. Build it with HEADRACE_CPU=ON.");
#endif
  }
  if (id.first == "cuda") {
#ifdef HEADRACE_WITH_CUDA
    std::unique_ptr<Backend> backend = make_cuda_backend(id.second);  // First, as it names a missing driver.
    return std::make_shared<Device>(std::move(backend), make_cuda_pager(id.second));
#else
    throw DeviceError("This build of Headrace has no CUDA back end. Build it again with nvcc on the PATH.");
#endif
  }
  if (id.first == "vulkan") {
#ifdef HEADRACE_WITH_VULKAN
    const std::shared_ptr<vulkan::Context> context = open_vulkan(id.second);
    return std::make_shared<Device>(make_vulkan_backend(context), make_vulkan_pager(context));
#else
    throw DeviceError(kNoVulkan);
#endif
  }
  throw DeviceError(fmt::format(R"(Headrace has no back end for "{}". Use "cpu", "cuda" or "vulkan".)", id.first));
}

// Returns the count to put back, or 0.
int swap_cpu_threads([[maybe_unused]] int count) {
#ifdef HEADRACE_WITH_CPU
  if (count > 0) return swap_cpu_thread_count(count);
#endif
  return 0;
}

}  // namespace

std::vector<DeviceInfo> list_vulkan_devices() {
#ifdef HEADRACE_WITH_VULKAN
  return describe_vulkan_adapters();
#else
  throw DeviceError(kNoVulkan);
#endif
}

CpuThreads::CpuThreads(int count) : before_(swap_cpu_threads(count)) {}
CpuThreads::~CpuThreads() { swap_cpu_threads(before_); }

std::shared_ptr<Device> open_device(const std::string& name) {
  static std::mutex mutex;
  // Never destroyed: at exit the driver may be gone before static destructors run.
  static auto& devices = *new std::map<DeviceId, std::shared_ptr<Device>>;
  const DeviceId id = parse(name);
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Device>& device = devices[id];
  if (!device) device = make_device(id);
  return device;
}

}  // namespace headrace

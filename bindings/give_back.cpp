// Gives the engine's idle memory to PyTorch when that runs short.
#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "bindings.h"
#include "os/available_memory.h"
#include "runtime/device.h"
#include "spill/allocator_watch.h"
#include "spill/process.h"

namespace headrace {
namespace {

// PyTorch rounds a request up, to as much as 20 MiB.
constexpr int64_t kDeviceSlackBytes = 32 << 20;
// What else the program allocates goes unseen.
constexpr int64_t kHostSlackBytes = 512 << 20;

// The CPU, and then each GPU. Devices are never destroyed.
std::array<std::atomic<Device*>, 129> watched{};

bool relieve_gpu(int index, int64_t bytes) noexcept {
  try {
    Device* const device = watched.at(index + 1);
    return device != nullptr &&
           device->give_back_device_memory(std::min(bytes, spill::kAllThereIs) + kDeviceSlackBytes);
  } catch (const std::exception&) {
    return false;  // PyTorch's own error says more.
  }
}

bool relieve_host(int /*index*/, int64_t bytes) noexcept {
  try {
    if (bytes < os::available_memory_bytes() - kHostSlackBytes) return false;
    bool freed = false;
    for (Device* const device : watched) freed |= device != nullptr && device->give_back_host_memory();
    return freed;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void bind_give_back(nb::module_& module) {
  spill::set_card_full_listener(relieve_gpu);
  module.def("give_back_to_torch", [](const std::shared_ptr<Device>& device, int cuda_index, bool is_spilling) {
    watched.at(cuda_index + 1) = device.get();
    spill::watch_cpu_allocator(relieve_host);
    if (cuda_index >= 0 && !is_spilling) spill::watch_cuda_allocator(relieve_gpu);
  });
}

}  // namespace headrace

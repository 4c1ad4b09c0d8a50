// An open Vulkan device and its one queue.
#pragma once

#include "backends/vulkan/driver/adapter.h"

namespace headrace::vulkan {

struct Gpu {
  Gpu(const Api& api, Adapter adapter);

  // Calls a vkCreate function, and returns an owner that calls the vkDestroy one.
  template <class Info, class Handle, class Destroy>
  Owned<Handle> make(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*), Destroy destroy,
                     const Info& info, std::string_view call) const {
    Handle handle{};
    check(create(device, &info, nullptr, &handle), call);
    return own(handle, destroy);
  }
  template <class Handle, class Destroy>
  Owned<Handle> own(Handle handle, Destroy destroy) const {
    return {handle, [destroy, parent = VkDevice(device)](Handle it) { destroy(parent, it, nullptr); }};
  }

  const Api vk;
  const Adapter adapter;
  Owned<VkDevice> device;
  VkQueue queue = nullptr;
};

}  // namespace headrace::vulkan

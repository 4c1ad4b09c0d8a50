// The only door from the rest of the engine to the back ends.
#pragma once

#include <memory>
#include <string>

#include "runtime/device.h"

namespace headrace {

// The process's one Device for "cpu", "cuda[:N]" or "vulkan[:N]". Throws DeviceError, with the remedy, on failure.
std::shared_ptr<Device> open_device(const std::string& name);

// While it lives, the CPU kernels that this thread prepares or launches use that many threads. 0 changes nothing.
class CpuThreads {
 public:
  explicit CpuThreads(int count);
  ~CpuThreads();
  CpuThreads(const CpuThreads&) = delete;
  CpuThreads& operator=(const CpuThreads&) = delete;

 private:
  int before_;
};

}  // namespace headrace

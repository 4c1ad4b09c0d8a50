// What can be told of a device without opening it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace headrace {

struct DeviceInfo {
  std::string name;  // For open_device.
  std::string hardware, driver;
  std::string kind;         // "discrete", "integrated" or "software".
  std::string path;         // The kernels that it would use.
  std::string pci_address;  // "0000:03:00", or empty.
  std::string obstacle;     // Why it cannot be used, if so.
  uint32_t vendor = 0;      // PCI's number.
  int64_t memory_bytes = 0;
};

// Named "vulkan:N", the best first. Throws DeviceError, with the remedy, if there is no back end, loader or driver.
std::vector<DeviceInfo> list_vulkan_devices();

}  // namespace headrace

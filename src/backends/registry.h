// The only door from the rest of the engine to the back ends.
#pragma once

#include <memory>
#include <string>

#include "runtime/device.h"

namespace headrace {

// The process's one Device for "cpu", "cuda" or "cuda:N". Throws DeviceError, with the remedy, if it cannot be had.
std::shared_ptr<Device> open_device(const std::string& name);

}  // namespace headrace

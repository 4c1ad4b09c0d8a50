#pragma once

#include <memory>

#include "spill/driver.h"

namespace headrace::spill {

// Loads NVIDIA's driver, and throws DeviceError if it is missing or cannot map host pages.
std::unique_ptr<Driver> open_cuda_driver(int device_index);

}  // namespace headrace::spill

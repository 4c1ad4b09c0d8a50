#pragma once

#include <memory>

#include "spill/driver.h"

namespace headrace::spill {

// `library` is from dlopen, and is or depends on AMD's HIP runtime. Throws DeviceError if a trial shows that this
// release cannot put pages on the host, or cannot replace a page.
std::unique_ptr<Driver> open_hip_driver(void* library, int device_index);

}  // namespace headrace::spill

#pragma once

#include <memory>

#include "os/library.h"
#include "spill/driver.h"

namespace headrace::spill {

// `library` is or depends on AMD's HIP runtime. Throws DeviceError if a trial shows that this
// release cannot put pages on the host, or cannot replace a page.
std::unique_ptr<Driver> open_hip_driver(os::Library library, int device_index);

}  // namespace headrace::spill

// Times one case on a device.
#pragma once

#include "cases.h"
#include "runtime/device.h"

namespace headrace::bench {

struct Measurement {
  std::string kernels;
  double seconds = 0;
  int64_t bytes = 0;  // Each operand and the result, once.
};

// The median of a few rounds of back-to-back launches on the same random data, so small tensors stay in the cache.
Measurement measure(const std::shared_ptr<Device>& device, const Case& one);

}  // namespace headrace::bench

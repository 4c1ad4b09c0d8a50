// What passes and the planner may know of a device. They never ask which device it is.
#pragma once

#include <cstdint>

#include "ops/op.h"

namespace headrace {

// Of every buffer that a plan lays out, on every device.
constexpr int64_t kBufferAlignmentBytes = 256;

struct Capabilities {
  bool records = false;             // Backend::record works.
  bool has_fp8 = false;             // Some kernels make use of an op's `allow_fp8`.
  bool scales_linears = false;      // Linear::kScale is taken, and is quicker than a pass of its own.
  int64_t max_grouped_linears = 1;  // The most parts of a GroupedLinear; 1 if the device has no use for it.
  // Whether an op of ops/gradients.h, or a form that only the passes make, has a kernel on operands of these types. If
  // not, or if this is null, ordinary ops do its work.
  bool (*has_kernel)(const Op& op, OperandTypes operands) = nullptr;
};

}  // namespace headrace

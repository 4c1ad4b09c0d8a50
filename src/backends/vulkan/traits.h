// What kernels may know about a Vulkan device, and the limits that make one pretend to be smaller.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace::vulkan {

// A cooperative product of float16 [rows, depth] and [depth, columns], summed in float32.
struct MatrixShape {
  int rows = 16, columns = 16, depth = 16;
  bool has_narrow_sums = true;  // They may also be float16.
  bool takes_bfloat16 = false;  // The operands may be that.
};

struct Traits {
  int lanes = 32;  // In each subgroup of every pipeline.
  std::optional<MatrixShape> matrix;
  int accumulators = 32;  // The float32 sums that a lane can keep without spilling registers.
  int units = 32;         // Cores that each run whole workgroups.
  int64_t shared_bytes = 32 << 10;
  int64_t most_threads = 256;
  int64_t most_groups = 65'535;  // In one dispatch.
  int64_t largest_buffer_bytes = int64_t{1} << 30;
  int64_t memory_bytes = INT64_MAX;  // A forced bound on all buffers on the device together.
  double submission_flops = 5e10;    // A submission ends once it holds this much work.
  bool has_float64 = false;
};

// Applies text such as "matrices=0,shared=32768". Limits only shrink, except that `lanes` may be any power of two from
// `least_lanes` to `most_lanes`. Throws DeviceError on anything else.
void force_limits(std::string_view text, int least_lanes, int most_lanes, Traits& traits);

// "16x16x16 matrices, 32 lanes"
std::string describe_path(const Traits& traits);

}  // namespace headrace::vulkan

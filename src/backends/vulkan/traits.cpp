#include "backends/vulkan/traits.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <charconv>

#include "core/error.h"

namespace headrace::vulkan {
namespace {

template <class T>
bool lower(T& limit, int64_t value, int64_t least) {
  limit = static_cast<T>(std::min(static_cast<int64_t>(limit), value));
  return value >= least;
}

bool force_limit(std::string_view name, int64_t value, int least_lanes, int most_lanes, Traits& traits) {
  if (name == "matrices") {
    if (value == 0) traits.matrix.reset();
    return true;
  }
  if (name == "narrow_sums") {
    if (traits.matrix && value == 0) traits.matrix->has_narrow_sums = false;
    return true;
  }
  if (name == "bfloat16") {
    if (traits.matrix && value == 0) traits.matrix->takes_bfloat16 = false;
    return true;
  }
  if (name == "float64") {
    traits.has_float64 = traits.has_float64 && value != 0;
    return true;
  }
  if (name == "lanes") {
    traits.lanes = static_cast<int>(value);
    return value >= least_lanes && value <= most_lanes && std::has_single_bit(static_cast<uint64_t>(value));
  }
  if (name == "accumulators") return lower(traits.accumulators, value, 32);
  if (name == "units") return lower(traits.units, value, 1);
  if (name == "shared") return lower(traits.shared_bytes, value, 32 << 10);
  if (name == "threads") return lower(traits.most_threads, value, 256);
  if (name == "groups") return lower(traits.most_groups, value, 1);
  if (name == "buffer") return lower(traits.largest_buffer_bytes, value, 16 << 20);
  if (name == "memory") return lower(traits.memory_bytes, value, 1);
  if (name == "flops") return lower(traits.submission_flops, value, 1);
  return false;
}

}  // namespace

void force_limits(std::string_view text, int least_lanes, int most_lanes, Traits& traits) {
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), item.size() + 1));
    const size_t equals = std::min(item.find('='), item.size());
    const std::string_view digits = item.substr(std::min(equals + 1, item.size()));
    int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    if (error == std::errc() && end == digits.end() &&
        force_limit(item.substr(0, equals), value, least_lanes, most_lanes, traits)) {
      continue;
    }
    throw DeviceError(
        fmt::format("HEADRACE_VULKAN_LIMITS cannot hold \"{}\". It takes, between commas: matrices=0, narrow_sums=0, "
                    "bfloat16=0, float64=0, lanes={} to {}, units=N, accumulators=32 or more, shared=32768 or more, "
                    "threads=256 or more, groups=N, buffer=16777216 or more, memory=BYTES and flops=N.",
                    item, least_lanes, most_lanes));
  }
}

std::string describe_path(const Traits& traits) {
  if (!traits.matrix) return fmt::format("no matrix units, {} lanes", traits.lanes);
  const MatrixShape& matrix = *traits.matrix;
  return fmt::format("{}x{}x{} matrices{}, {} lanes", matrix.rows, matrix.columns, matrix.depth,
                     matrix.takes_bfloat16 ? " with bfloat16" : "", traits.lanes);
}

}  // namespace headrace::vulkan

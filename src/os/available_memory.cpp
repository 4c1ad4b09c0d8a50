#include "os/available_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>

namespace headrace::os {
namespace {

using std::filesystem::path;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// The number after `key` at the start of a line; with no key, the file's first number.
std::optional<int64_t> read_number(const path& file, const std::string& key = "") {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) return number;
  }
  return std::nullopt;
}

// Versions 1 and 2 of control groups differ only in their names.
struct GroupFiles {
  const char *marker, *mount, *limit, *usage, *cache_prefix;
};
constexpr GroupFiles kVersion1{":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                               "total_"};
constexpr GroupFiles kVersion2{"0::/", "sys/fs/cgroup", "memory.max", "memory.current", ""};

int64_t left_in_group(const path& folder, const GroupFiles& files) {
  const std::optional<int64_t> limit = read_number(folder / files.limit);
  if (!limit) return kUnlimited;
  int64_t used = read_number(folder / files.usage).value_or(0);
  for (const std::string cache : {"active_file ", "inactive_file "}) {
    used -= read_number(folder / "memory.stat", files.cache_prefix + cache).value_or(0);
  }
  return *limit - std::clamp<int64_t>(used, 0, *limit);
}

int64_t left_in_groups(const path& root, const GroupFiles& files) {
  int64_t left = kUnlimited;
  const std::string marker = files.marker;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string line; std::getline(stream, line);) {
    const size_t at = line.find(marker);
    if (at == std::string::npos) continue;
    for (path group = line.substr(at + marker.size());; group = group.parent_path()) {
      left = std::min(left, left_in_group(root / files.mount / group, files));
      if (!group.has_relative_path()) break;
    }
  }
  return left;
}

// What `ulimit -d` leaves.
int64_t left_in_process(const path& root) {
  const std::optional<int64_t> limit = read_number(root / "proc/self/limits", "Max data size");
  if (!limit) return kUnlimited;
  return std::max<int64_t>(0, *limit - read_number(root / "proc/self/status", "VmData:").value_or(0) * 1024);
}

}  // namespace

int64_t available_memory_bytes(const path& root, Swap swap) {
  const std::optional<int64_t> free_kib = read_number(root / "proc/meminfo", "MemAvailable:");
  const int64_t swap_kib = swap == Swap::kIncluded ? read_number(root / "proc/meminfo", "SwapFree:").value_or(0) : 0;
  const int64_t machine_bytes = free_kib ? (*free_kib + swap_kib) * 1024 : kUnlimited;
  return std::min(
      {machine_bytes, left_in_groups(root, kVersion1), left_in_groups(root, kVersion2), left_in_process(root)});
}

}  // namespace headrace::os

#include "onnx/device_pool.h"

#include <algorithm>

namespace headrace::onnx {

std::shared_ptr<std::byte> DevicePool::allocate(int64_t bytes) {
  // A new block stalls the device, so each has room to spare.
  constexpr int64_t kSpareBytes = int64_t{32} << 20;
  bytes = round_up(bytes, kBufferAlignmentBytes);
  for (size_t index = 0;; ++index) {
    if (index == blocks_.size()) {
      const auto lock = device_.lock();
      std::unique_ptr<Arena> arena = device_.backend().make_arena();
      arena->resize(bytes + kSpareBytes * static_cast<int64_t>(index + 1));
      const int64_t size_bytes = arena->size_bytes();
      blocks_.push_back({std::move(arena), {{0, size_bytes}}});
    }
    auto& gaps = blocks_[index].gaps;
    const auto gap = std::ranges::find_if(gaps, [&](const auto& entry) { return entry.second >= bytes; });
    if (gap == gaps.end()) continue;
    const int64_t offset_bytes = gap->first;
    if (gap->second > bytes) gaps.emplace(offset_bytes + bytes, gap->second - bytes);
    gaps.erase(gap);
    return {blocks_[index].arena->base() + offset_bytes,
            [this, index, offset_bytes, bytes](std::byte* /*address*/) { release(index, offset_bytes, bytes); }};
  }
}

void DevicePool::release(size_t block, int64_t offset_bytes, int64_t bytes) {
  auto& gaps = blocks_[block].gaps;
  if (const auto after = gaps.find(offset_bytes + bytes); after != gaps.end()) {
    bytes += after->second;
    gaps.erase(after);
  }
  const auto next = gaps.lower_bound(offset_bytes);
  if (next != gaps.begin() && std::prev(next)->first + std::prev(next)->second == offset_bytes) {
    std::prev(next)->second += bytes;
  } else {
    gaps.emplace(offset_bytes, bytes);
  }
}

}  // namespace headrace::onnx

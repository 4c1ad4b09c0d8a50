#include "backends/cpu/arena.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "os/address_range.h"
#include "os/available_memory.h"

namespace headrace::cpu {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

class HostArena final : public Arena {
 public:
  std::byte* base() const override { return range_.base(); }
  int64_t size_bytes() const override { return range_.usable_bytes(); }

  void resize(int64_t bytes) override {
    if (bytes <= size_bytes()) {
      range_.resize(bytes);
      return;
    }
    // Linux grants more than it has and kills the process on first use, so ask what it has beforehand.
    const int64_t possible_bytes =
        size_bytes() + std::min(os::available_memory_bytes(), range_.reserved_bytes() - size_bytes());
    if (bytes > possible_bytes || !range_.resize(bytes)) {
      throw OutOfMemoryError(
          fmt::format("This call needs {} MiB of working memory, but the machine can give {} MiB. Use a smaller size "
                      "or batch, or free some memory.",
                      (bytes - 1) / kMebibyte + 1, possible_bytes / kMebibyte));
    }
  }

 private:
  os::AddressRange range_;
};

}  // namespace

std::unique_ptr<Arena> make_arena() { return std::make_unique<HostArena>(); }

}  // namespace headrace::cpu

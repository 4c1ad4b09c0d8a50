#include "backends/cpu/arena.h"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "core/available_memory.h"
#include "core/error.h"

namespace headrace::cpu {
namespace {

constexpr int64_t kMebibyte = int64_t{1} << 20;

class HostArena final : public Arena {
 public:
  // Address space for all of the machine's memory, or as much as a limit on address space leaves.
  HostArena() : page_bytes_(sysconf(_SC_PAGESIZE)), reserved_bytes_(sysconf(_SC_PHYS_PAGES) * page_bytes_) {
    for (; reserved_bytes_ >= kMebibyte; reserved_bytes_ = round_up(reserved_bytes_ / 2, page_bytes_)) {
      void* address = mmap(nullptr, reserved_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (address == MAP_FAILED) continue;
      base_ = static_cast<std::byte*>(address);
      // Only a hint. Kernels walk many rows at once, which overflows the TLB with small pages.
      madvise(base_, reserved_bytes_, MADV_HUGEPAGE);
      return;
    }
    throw OutOfMemoryError("The process has no address space left for working memory. Raise its limit (ulimit -v).");
  }
  HostArena(const HostArena&) = delete;
  HostArena& operator=(const HostArena&) = delete;
  ~HostArena() override { munmap(base_, reserved_bytes_); }

  std::byte* base() const override { return base_; }
  int64_t size_bytes() const override { return size_bytes_; }

  void resize(int64_t bytes) override {
    if (bytes > size_bytes_) {
      grow(bytes);
      return;
    }
    const int64_t kept_bytes = round_up(bytes, page_bytes_);
    madvise(base_ + kept_bytes, size_bytes_ - kept_bytes, MADV_DONTNEED);
    mprotect(base_ + kept_bytes, size_bytes_ - kept_bytes, PROT_NONE);
    size_bytes_ = kept_bytes;
  }

 private:
  // Linux grants more than it has and kills the process on first use, so ask what it has beforehand.
  void grow(int64_t bytes) {
    const int64_t possible_bytes = size_bytes_ + std::min(available_memory_bytes(), reserved_bytes_ - size_bytes_);
    if (bytes > possible_bytes || mprotect(base_, round_up(bytes, page_bytes_), PROT_READ | PROT_WRITE) != 0) {
      throw OutOfMemoryError(
          fmt::format("This call needs {} MiB of working memory, but the machine can give {} MiB. Use a smaller size "
                      "or batch, or free some memory.",
                      (bytes - 1) / kMebibyte + 1, possible_bytes / kMebibyte));
    }
    size_bytes_ = round_up(bytes, page_bytes_);
  }

  int64_t page_bytes_;
  int64_t reserved_bytes_;
  std::byte* base_ = nullptr;
  int64_t size_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Arena> make_arena() { return std::make_unique<HostArena>(); }

}  // namespace headrace::cpu

#include "os/address_range.h"

#include <sys/mman.h>
#include <unistd.h>

#include "core/error.h"
#include "core/shape.h"

namespace headrace::os {

AddressRange::AddressRange()
    : page_bytes_(sysconf(_SC_PAGESIZE)), reserved_bytes_(sysconf(_SC_PHYS_PAGES) * page_bytes_) {
  constexpr int64_t kLeastBytes = int64_t{1} << 20;
  for (; reserved_bytes_ >= kLeastBytes; reserved_bytes_ = round_up(reserved_bytes_ / 2, page_bytes_)) {
    void* address = mmap(nullptr, reserved_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (address == MAP_FAILED) continue;
    base_ = static_cast<std::byte*>(address);
    // Only a hint. Kernels walk many rows at once, which overflows the TLB with small pages.
    madvise(base_, reserved_bytes_, MADV_HUGEPAGE);
    return;
  }
  throw OutOfMemoryError("The process has no address space left for working memory. Raise its limit (ulimit -v).");
}

AddressRange::~AddressRange() { munmap(base_, reserved_bytes_); }

bool AddressRange::resize(int64_t bytes) {
  if (bytes > reserved_bytes_) return false;
  bytes = round_up(bytes, page_bytes_);
  if (bytes > usable_bytes_) {
    if (mprotect(base_, bytes, PROT_READ | PROT_WRITE) != 0) return false;
  } else {
    madvise(base_ + bytes, usable_bytes_ - bytes, MADV_DONTNEED);
    mprotect(base_ + bytes, usable_bytes_ - bytes, PROT_NONE);
  }
  usable_bytes_ = bytes;
  return true;
}

}  // namespace headrace::os

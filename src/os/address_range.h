// Address space whose first part is backed by memory, and can grow and shrink without moving.
#pragma once

#include <cstddef>
#include <cstdint>

namespace headrace::os {

class AddressRange {
 public:
  // As large as the machine's memory, or as a limit on address space leaves. Throws OutOfMemoryError if it leaves none.
  AddressRange();
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  std::byte* base() const { return base_; }
  int64_t reserved_bytes() const { return reserved_bytes_; }
  int64_t usable_bytes() const { return usable_bytes_; }

  // Rounds up to whole pages, and hands those beyond back to the system. False if the system refuses.
  bool resize(int64_t bytes);

 private:
  int64_t page_bytes_;
  int64_t reserved_bytes_;
  std::byte* base_ = nullptr;
  int64_t usable_bytes_ = 0;
};

}  // namespace headrace::os

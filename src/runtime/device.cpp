#include "runtime/device.h"

#include <algorithm>

#include "core/error.h"

namespace headrace {

Device::Device(std::unique_ptr<Backend> backend, std::unique_ptr<Pager> pager)
    : backend_(std::move(backend)), pager_(std::move(pager)), arena_(backend_->make_arena()) {}

int64_t Device::arena_bytes() const {
  const std::scoped_lock lock(mutex_);
  return arena_->size_bytes();
}

void Device::grow_arena(int64_t bytes) {
  if (bytes > arena_->size_bytes()) arena_->resize(bytes);
}

void Device::drop_claim(int64_t bytes) noexcept {
  claims_.erase(claims_.find(bytes));
  const int64_t needed = claims_.empty() ? 0 : *claims_.rbegin();
  if (running_ || needed >= std::min(bytes, arena_->size_bytes())) return;
  try {
    arena_->resize(needed);
  } catch (const Error&) {
    // A failed device reports itself on its next use; here it only means that the memory stays.
  }
}

}  // namespace headrace

#include "runtime/device.h"

#include "core/error.h"

namespace headrace {

Device::Device(std::unique_ptr<Backend> backend) : backend_(std::move(backend)), arena_(backend_->make_arena()) {}

int64_t Device::arena_bytes() const {
  const std::scoped_lock lock(mutex_);
  return arena_->size_bytes();
}

void Device::claim(int64_t bytes) {
  if (bytes > arena_->size_bytes()) arena_->resize(bytes);
  claims_.insert(bytes);
}

void Device::drop_claim(int64_t bytes) noexcept {
  claims_.erase(claims_.find(bytes));
  const int64_t needed = claims_.empty() ? 0 : *claims_.rbegin();
  if (running_ || needed >= bytes) return;
  try {
    arena_->resize(needed);
  } catch (const Error&) {
    // A failed device reports itself on its next use; here it only means that the memory stays.
  }
}

}  // namespace headrace

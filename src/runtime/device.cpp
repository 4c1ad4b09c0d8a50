#include "runtime/device.h"

#include <algorithm>

#include "core/error.h"
#include "os/available_memory.h"
#include "runtime/budget.h"

namespace headrace {

Device::Device(std::unique_ptr<Backend> backend, std::unique_ptr<Pager> pager)
    : backend_(std::move(backend)), pager_(std::move(pager)), arena_(backend_->make_arena()) {}

int64_t Device::arena_bytes() const {
  const std::scoped_lock lock(mutex_);
  return arena_->size_bytes();
}

int64_t Device::free_bytes() const {
  return pager_ ? pager_->free_bytes(Place::kDevice) : os::available_memory_bytes();
}

bool Device::give_back_device_memory(int64_t bytes) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || running_ || !pager_) return false;
  int64_t lacking_bytes = bytes - free_bytes();
  const int64_t withheld_bytes = pager_->withheld_bytes();
  if (lacking_bytes + withheld_bytes <= 0) return false;
  lacking_bytes -= arena_->size_bytes();
  Blocks idle;
  for (const auto& reference : budgets_) {
    if (const auto budget = reference.lock()) std::ranges::copy(budget->movable_blocks(), std::back_inserter(idle));
  }
  std::stable_sort(idle.begin(), idle.end(), [](const auto& a, const auto& b) { return a->last_use < b->last_use; });
  size_t leaving = 0;
  int64_t new_host_bytes = 0;
  for (; lacking_bytes + withheld_bytes > 0 && leaving < idle.size(); ++leaving) {
    lacking_bytes -= idle[leaving]->bytes;
    new_host_bytes += idle[leaving]->has_host_memory ? 0 : idle[leaving]->bytes;
  }
  if (lacking_bytes > 0 || (new_host_bytes > 0 && new_host_bytes > spare_host_bytes(*pager_))) return false;
  if (leaving == 0 && arena_->size_bytes() == 0) return false;
  arena_->resize(0);
  for (size_t i = 0; i < leaving; ++i) idle[i]->move_to(Place::kHost);
  return true;
}

bool Device::give_back_host_memory() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || running_) return false;
  bool freed = !pager_ && arena_->size_bytes() > 0;
  if (freed) arena_->resize(0);
  for (const auto& reference : budgets_) {
    if (const auto budget = reference.lock()) freed |= budget->drop_idle_host_memory();
  }
  return freed;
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

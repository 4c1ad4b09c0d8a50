// A back end together with the one arena that every model and size on it shares.
#pragma once

#include <memory>
#include <mutex>
#include <set>

#include "runtime/backend.h"
#include "runtime/pager.h"

namespace headrace {

class Device {
 public:
  explicit Device(std::unique_ptr<Backend> backend, std::unique_ptr<Pager> pager = nullptr);

  // For calling the back end directly, which serves one thread at a time.
  std::unique_lock<std::recursive_mutex> lock() const { return std::unique_lock(mutex_); }
  Backend& backend() { return *backend_; }
  // Null if weights cannot move between this device and the host.
  Pager* pager() { return pager_.get(); }
  int64_t arena_bytes() const;

 private:
  friend class Budget;
  friend class Executable;

  // The rest need `mutex_` held. The arena grows for each run, and shrinks to the largest claim left when one is
  // dropped. A budget may shrink it further.
  void grow_arena(int64_t bytes);
  void claim(int64_t bytes) { claims_.insert(bytes); }
  void drop_claim(int64_t bytes) noexcept;

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Pager> pager_;
  std::unique_ptr<Arena> arena_;
  std::multiset<int64_t> claims_;
  bool running_ = false;
  // Recursive, because a poll may run host code that frees an Executable.
  mutable std::recursive_mutex mutex_;
};

}  // namespace headrace

// A back end together with the one arena that every model and size on it shares.
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "runtime/backend.h"
#include "runtime/pager.h"

namespace headrace {

class Budget;

class Device {
 public:
  explicit Device(std::unique_ptr<Backend> backend, std::unique_ptr<Pager> pager = nullptr);

  // For calling the back end directly, which serves one thread at a time.
  std::unique_lock<std::recursive_mutex> lock() const { return std::unique_lock(mutex_); }
  Backend& backend() { return *backend_; }
  // Null if the device's memory is the host's.
  Pager* pager() { return pager_.get(); }
  int64_t arena_bytes() const;
  // On the host, within a container's limit.
  int64_t free_bytes() const;

  // For the program that we run in, when it needs `bytes` and less is free. Neither waits for a run on another thread
  // or disturbs one, and each says whether it freed anything.
  // The arena goes first, then weights move to the host, the longest idle first. Nothing goes unless that would do.
  bool give_back_device_memory(int64_t bytes);
  // Frees what the next run can make again.
  bool give_back_host_memory();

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
  std::vector<std::weak_ptr<Budget>> budgets_;
  int64_t clock_ = 0;  // Orders the uses of blocks.
  bool running_ = false;
  // Recursive, because a poll may run host code that frees an Executable.
  mutable std::recursive_mutex mutex_;
};

}  // namespace headrace

// A back end together with the one arena that every model and size on it shares.
#pragma once

#include <memory>
#include <mutex>
#include <set>

#include "runtime/backend.h"

namespace headrace {

class Device {
 public:
  explicit Device(std::unique_ptr<Backend> backend);

  Backend& backend() { return *backend_; }
  int64_t arena_bytes() const;

 private:
  friend class Executable;

  // The rest need `mutex_` held. The arena is as large as the largest claim, and shrinks when that one is dropped.
  void claim(int64_t bytes);
  void drop_claim(int64_t bytes) noexcept;

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Arena> arena_;
  std::multiset<int64_t> claims_;
  bool running_ = false;
  // Recursive, because a poll may run host code that frees an Executable.
  mutable std::recursive_mutex mutex_;
};

}  // namespace headrace

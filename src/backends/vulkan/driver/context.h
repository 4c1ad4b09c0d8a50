// Everything that belongs to one open device. Buffers, kernels and recordings each keep it alive.
#pragma once

#include <mutex>

#include "backends/vulkan/driver/staging.h"

namespace headrace::vulkan {

// Where a kernel reports an index that lies outside its table.
struct IndexFault {
  int64_t index = 0;
  uint32_t entries = 0, is_set = 0;
};

class Context {
 public:
  Context(const Api& api, Adapter adapter);
  ~Context();

  // Guards the members below. It also frees the buffers that were retired meanwhile.
  std::unique_lock<std::recursive_mutex> lock();
  // Frees a buffer once queued work is done with it. It never waits for another thread, which may need a lock of ours.
  void retire(std::unique_ptr<Allocation> allocation) noexcept;
  // Waits for all work, and throws what its kernels reported.
  void synchronize();

  const Gpu gpu;
  Memory memory;
  Pipelines pipelines;
  Allocation fault;
  Stream stream;
  Staging staging;

 private:
  void free_retired() noexcept;

  std::recursive_mutex mutex_;
  std::mutex retired_mutex_;
  std::vector<std::unique_ptr<Allocation>> retired_;
};

// Memory for tensors, which may be dropped at any time, on any thread.
class Buffer {
 public:
  Buffer(std::shared_ptr<Context> context, int64_t bytes, Use use);
  ~Buffer() { context_->retire(std::move(allocation_)); }

  std::byte* address() const { return allocation_->address(); }

 private:
  std::shared_ptr<Context> context_;
  std::unique_ptr<Allocation> allocation_;
};

}  // namespace headrace::vulkan

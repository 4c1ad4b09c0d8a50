#include "backends/vulkan/driver/context.h"

#include <fmt/core.h>

#include <cstring>

#include "core/error.h"

namespace headrace::vulkan {

Context::Context(const Api& api, Adapter adapter)
    : gpu(api, std::move(adapter)),
      memory(gpu),
      pipelines(gpu),
      fault(memory, sizeof(IndexFault), Use::kDownload),
      stream(gpu, memory, pipelines),
      staging(memory, stream) {
  std::memset(fault.mapped(), 0, sizeof(IndexFault));
}

Context::~Context() {
  try {
    stream.finish();
  } catch (const Error&) {
    // A lost device runs nothing more.
  }
}

std::unique_lock<std::recursive_mutex> Context::lock() {
  std::unique_lock lock(mutex_);
  free_retired();
  return lock;
}

void Context::retire(std::unique_ptr<Allocation> allocation) noexcept {
  {
    const std::scoped_lock lock(retired_mutex_);
    retired_.push_back(std::move(allocation));
  }
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) free_retired();
}

void Context::free_retired() noexcept {
  if (stream.is_recording()) return;
  std::vector<std::unique_ptr<Allocation>> retired;
  {
    const std::scoped_lock lock(retired_mutex_);
    retired.swap(retired_);
  }
  try {
    if (!retired.empty()) stream.finish();
  } catch (const Error&) {
    // A failed device reports itself on its next use.
  }
}

void Context::synchronize() {
  stream.finish();
  IndexFault found;
  std::memcpy(&found, fault.mapped(), sizeof found);
  if (found.is_set == 0) return;
  std::memset(fault.mapped(), 0, sizeof found);
  throw IndexError(fmt::format("Index {} is out of range for a table of {} entries. Use indices from 0 to {}.",
                               found.index, found.entries, found.entries - 1));
}

Buffer::Buffer(std::shared_ptr<Context> context, int64_t bytes, Use use) : context_(std::move(context)) {
  const auto lock = context_->lock();
  allocation_ = std::make_unique<Allocation>(context_->memory, bytes, use);
}

}  // namespace headrace::vulkan

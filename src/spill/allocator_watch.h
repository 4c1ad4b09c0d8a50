// Lets memory that lies idle elsewhere in the process be freed when PyTorch's own allocators run short. PyTorch has no
// hook that sees a request's size and can have it tried again, so this wraps c10::Allocator::allocate.
#pragma once

#include <cstdint>

namespace headrace::spill {

constexpr int64_t kAllThereIs = int64_t{1} << 60;

// True if it has freed anything. It is called on any thread, and must not throw or wait for Python.
using Relief = bool (*)(int device_index, int64_t bytes) noexcept;

// Called when a request fails, which is then tried once more. Each is false if PyTorch's allocator cannot be found, and
// does nothing the second time.
bool watch_cuda_allocator(Relief relief);
// Also called before each large request, since Linux grants more than it has and kills the process later.
bool watch_cpu_allocator(Relief relief);

}  // namespace headrace::spill

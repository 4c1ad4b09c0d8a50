// The two things that PyTorch's pluggable allocator has no callback for. We never link libtorch, so they use symbols
// that it exports, looked up in the libraries already loaded. Each survives a release that lacks those symbols.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace headrace::spill {

// Throws c10::OutOfMemoryError, which Python sees as torch.OutOfMemoryError and which makes cuDNN's callers try a
// smaller workspace. Without the symbols it throws our own OutOfMemoryError, seen as a RuntimeError.
[[noreturn]] void throw_torch_out_of_memory(const std::string& message);

using CacheInfo = void (*)(void* allocator, int8_t device_index, size_t* largest_block_bytes);

// Overrides cacheInfo, which `cudnn.benchmark = True` calls and which otherwise always throws, in the current
// allocator. False without the symbols.
bool override_cache_info(CacheInfo replacement);

}  // namespace headrace::spill

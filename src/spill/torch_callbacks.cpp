// The signatures are those of torch/csrc/cuda/CUDAPluggableAllocator.h.
#include "spill/torch_callbacks.h"

#include "core/error.h"
#include "spill/process.h"
#include "spill/torch_symbols.h"

namespace headrace::spill {
namespace {

// PyTorch does not check for null, so failure must throw.
void* allocate(size_t bytes, int device_index, Stream stream) {
  try {
    return reinterpret_cast<void*>(allocator_of(device_index).allocate(static_cast<int64_t>(bytes), stream));
  } catch (const OutOfMemoryError& error) {
    throw_torch_out_of_memory(error.what());
  }
}

void free_block(void* pointer, size_t /*bytes*/, int device_index, Stream /*stream*/) {
  try {
    allocator_of(device_index).free(reinterpret_cast<Address>(pointer));
  } catch (const DeviceError&) {
    // This runs in destructors. The block stays in the queue, and the next allocation meets the same failure.
  }
}

void record_stream(void* pointer, Stream stream) {
  for (Allocator* allocator : allocators_in_use()) {
    if (allocator->record_stream(reinterpret_cast<Address>(pointer), stream)) return;
  }
}

void empty_cache() {
  for (Allocator* allocator : allocators_in_use()) allocator->empty_cache();
}

void set_memory_fraction(double fraction, int device_index) {
  allocator_of(device_index).set_memory_fraction(fraction);
}

void begin_capture(int device_index, PoolId pool, std::function<bool(Stream)> filter) {
  allocator_of(device_index).begin_capture(pool, std::move(filter));
}

void end_capture(int device_index, PoolId pool) { allocator_of(device_index).end_capture(pool); }
void release_pool(int device_index, PoolId pool) { allocator_of(device_index).release_pool(pool); }

void cache_info(void* /*allocator*/, int8_t device_index, size_t* largest_block_bytes) {
  *largest_block_bytes = allocator_of(device_index).bytes_without_spilling();
}

uintptr_t address_of(auto* function) { return reinterpret_cast<uintptr_t>(function); }

}  // namespace

std::map<std::string, uintptr_t> torch_callbacks() {
  return {{"allocate", address_of(allocate)},
          {"free", address_of(free_block)},
          {"set_record_stream_fn", address_of(record_stream)},
          {"set_reset_fn", address_of(empty_cache)},
          {"set_memory_fraction_fn", address_of(set_memory_fraction)},
          {"set_begin_allocate_to_pool", address_of(begin_capture)},
          {"set_end_allocate_to_pool_fn", address_of(end_capture)},
          {"set_release_pool", address_of(release_pool)}};
}

bool support_cudnn_benchmark() { return override_cache_info(cache_info); }

}  // namespace headrace::spill

#include "backends/cuda/arena.h"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "backends/cuda/virtual_memory.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
// A chunk is mapped and freed whole. Large ones take fewer calls; a cut inside one makes its first part anew.
constexpr int64_t kLargestChunkBytes = 256 * kMebibyte;

struct MemoryInfo {
  size_t free_bytes = 0, total_bytes = 0;
};

MemoryInfo memory_info() {
  MemoryInfo info;
  check(cudaMemGetInfo(&info.free_bytes, &info.total_bytes), "asking for the GPU's free memory");
  return info;
}

[[noreturn]] void throw_out_of_memory(int device_index, int64_t wanted_bytes, int64_t held_bytes) {
  throw OutOfMemoryError(fmt::format(
      R"(Headrace needs {} MiB of working memory on "cuda:{}", but can get only {} MiB. Free some GPU memory, or use )"
      "a smaller size or batch.",
      ceil_div(wanted_bytes, kMebibyte), device_index, (memory_info().free_bytes + held_bytes) / kMebibyte));
}

void wait_before_freeing() { check(cudaDeviceSynchronize(), "waiting for work that uses memory about to be freed"); }

class MappedArena final : public Arena {
 public:
  MappedArena(const Context& context, int device_index) : context_(context) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties_.location.id = device_index;
    page_bytes_ = page_bytes_at(properties_.location);
    reserved_bytes_ = round_up(static_cast<int64_t>(memory_info().total_bytes), page_bytes_);
    check_driver(HEADRACE_DRIVER_FUNCTION(cuMemAddressReserve)(&base_, reserved_bytes_, 0, 0, 0),
                 "reserving addresses");
  }

  ~MappedArena() override {
    const Context::Scope scope(context_);
    if (!chunk_bytes_.empty()) ignore(cudaDeviceSynchronize());
    unmap_down_to(0);
    free_addresses_(base_, reserved_bytes_);
  }

  MappedArena(const MappedArena&) = delete;
  MappedArena& operator=(const MappedArena&) = delete;

  std::byte* base() const override { return reinterpret_cast<std::byte*>(base_); }  // NOLINT(performance-no-int-to-ptr)
  int64_t size_bytes() const override { return size_bytes_; }

  void resize(int64_t bytes) override {
    const Context::Scope scope(context_);
    const int64_t wanted_bytes = round_up(bytes, page_bytes_);
    if (wanted_bytes < size_bytes_) {
      wait_before_freeing();
      unmap_down_to(wanted_bytes);
    }
    const int64_t kept_bytes = size_bytes_;
    while (size_bytes_ < wanted_bytes) {
      if (wanted_bytes > reserved_bytes_ || !map_chunk(std::min(wanted_bytes - size_bytes_, kLargestChunkBytes))) {
        unmap_down_to(kept_bytes);
        throw_out_of_memory(properties_.location.id, bytes, size_bytes_);
      }
    }
  }

 private:
  // False if the GPU has too little memory.
  bool map_chunk(int64_t bytes) {
    const CUdeviceptr address = base_ + size_bytes_;
    CUmemGenericAllocationHandle memory = 0;
    CUresult status = create_(&memory, bytes, &properties_, 0);
    if (status == CUDA_SUCCESS) {
      status = map_(address, bytes, 0, memory, 0);
      // The mapping alone now keeps the memory.
      release_(memory);
    }
    if (status == CUDA_SUCCESS) {
      const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
      status = set_access_(address, bytes, &access, 1);
      if (status != CUDA_SUCCESS) unmap_(address, bytes);
    }
    if (status == CUDA_ERROR_OUT_OF_MEMORY) return false;
    check_driver(status, "mapping GPU memory");
    chunk_bytes_.push_back(bytes);
    size_bytes_ += bytes;
    return true;
  }

  void unmap_down_to(int64_t bytes) noexcept {
    for (; size_bytes_ > bytes; chunk_bytes_.pop_back()) {
      size_bytes_ -= chunk_bytes_.back();
      unmap_(base_ + size_bytes_, chunk_bytes_.back());
    }
  }

  decltype(&cuMemCreate) create_ = HEADRACE_DRIVER_FUNCTION(cuMemCreate);
  decltype(&cuMemRelease) release_ = HEADRACE_DRIVER_FUNCTION(cuMemRelease);
  decltype(&cuMemMap) map_ = HEADRACE_DRIVER_FUNCTION(cuMemMap);
  decltype(&cuMemUnmap) unmap_ = HEADRACE_DRIVER_FUNCTION(cuMemUnmap);
  decltype(&cuMemSetAccess) set_access_ = HEADRACE_DRIVER_FUNCTION(cuMemSetAccess);
  decltype(&cuMemAddressFree) free_addresses_ = HEADRACE_DRIVER_FUNCTION(cuMemAddressFree);

  Context context_;
  CUmemAllocationProp properties_{};
  CUdeviceptr base_ = 0;
  int64_t page_bytes_ = 0, reserved_bytes_ = 0, size_bytes_ = 0;
  std::vector<int64_t> chunk_bytes_;
};

class AllocatedArena final : public Arena {
 public:
  AllocatedArena(const Context& context, int device_index) : context_(context), device_index_(device_index) {}

  ~AllocatedArena() override {
    const Context::Scope scope(context_);
    memory_.reset();
  }

  AllocatedArena(const AllocatedArena&) = delete;
  AllocatedArena& operator=(const AllocatedArena&) = delete;

  std::byte* base() const override { return memory_.get(); }
  int64_t size_bytes() const override { return size_bytes_; }

  void resize(int64_t bytes) override {
    if (bytes == size_bytes_) return;
    const Context::Scope scope(context_);
    wait_before_freeing();
    const int64_t previous_bytes = size_bytes_;
    if (reallocate(bytes)) return;
    reallocate(previous_bytes);
    throw_out_of_memory(device_index_, bytes, size_bytes_);
  }

 private:
  // False, and empty, if the GPU has too little memory.
  bool reallocate(int64_t bytes) {
    memory_.reset();
    size_bytes_ = 0;
    void* address = nullptr;
    const cudaError_t status = cudaMalloc(&address, bytes);
    ignore(status);
    if (status == cudaErrorMemoryAllocation) return false;
    check(status, "allocating GPU memory");
    memory_.reset(static_cast<std::byte*>(address));
    size_bytes_ = bytes;
    return true;
  }

  Context context_;
  int device_index_;
  Owned<std::byte*, cudaFree> memory_;
  int64_t size_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Arena> make_device_arena(const Context& context, int device_index) {
  const Context::Scope scope(context);
  if (can_map_pages(device_index)) return std::make_unique<MappedArena>(context, device_index);
  return std::make_unique<AllocatedArena>(context, device_index);
}

}  // namespace headrace::cuda

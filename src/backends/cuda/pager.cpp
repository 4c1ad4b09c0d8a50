#include "backends/cuda/pager.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cuda/virtual_memory.h"
#include "core/capture_lock.h"
#include "core/error.h"
#include "os/available_memory.h"

namespace headrace {
namespace cuda {
namespace {

struct Locations {
  CUmemLocation device, host;
};

// Only a trial tells: a driver may have virtual memory, and a page size for the host, and yet make no page there.
bool maps_host_pages(const Locations& locations) {
  try {
    const int64_t bytes = page_bytes_at(locations.host);
    const PhysicalMemory page(bytes, locations.host);
    AddressRange(bytes, locations.device).show(page);
    return true;
  } catch (const Error&) {
    return false;
  }
}

class MappedPages final : public Pages {
 public:
  MappedPages(const Context& context, const Locations& locations, int64_t bytes, Place place)
      : context_(context), locations_(locations), bytes_(bytes) {
    addresses_.emplace(bytes, locations.device);
    if (place == Place::kDevice) on_device_ = std::make_unique<PhysicalMemory>(bytes, locations.device);
    addresses_->show(on_device_ ? *on_device_ : host_memory());
  }

  ~MappedPages() override {
    const Context::Scope scope(context_);
    const auto lock = lock_out_captures();
    ignore(cudaDeviceSynchronize());
    addresses_.reset();
    host_addresses_.reset();
    on_device_.reset();
    on_host_.reset();
  }

  MappedPages(const MappedPages&) = delete;
  MappedPages& operator=(const MappedPages&) = delete;

  std::byte* address() const override { return addresses_->base(); }

  // What was kept on the host is always written again, since edits to a weight cannot be seen.
  void move_to(Place place) override {
    const Context::Scope scope(context_);
    check(cudaDeviceSynchronize(), "waiting for work that uses weights about to move");
    if (place == Place::kHost) {
      const PhysicalMemory& memory = host_memory();
      copy(address(), host_addresses_->base());
      addresses_->show(memory);
      on_device_.reset();
    } else {
      auto memory = std::make_unique<PhysicalMemory>(bytes_, locations_.device);
      addresses_->show(*memory);
      on_device_ = std::move(memory);
      copy(host_addresses_->base(), address());
    }
  }

  void drop_host_memory() override {
    const Context::Scope scope(context_);
    host_addresses_.reset();
    on_host_.reset();
  }

 private:
  const PhysicalMemory& host_memory() {
    if (!on_host_) {
      auto memory = std::make_unique<PhysicalMemory>(bytes_, locations_.host);
      host_addresses_.emplace(bytes_, locations_.device).show(*memory);
      on_host_ = std::move(memory);
    }
    return *on_host_;
  }

  void copy(const void* from, void* to) const {
    check(cudaMemcpyAsync(to, from, bytes_, cudaMemcpyDefault, cudaStreamPerThread), "moving weights");
    check(cudaStreamSynchronize(cudaStreamPerThread), "moving weights");
  }

  Context context_;
  Locations locations_;
  int64_t bytes_;
  std::unique_ptr<PhysicalMemory> on_device_, on_host_;
  // The second always shows the host's memory, as the other end of a move.
  std::optional<AddressRange> addresses_, host_addresses_;
};

// For drivers that cannot map host pages. Kernels and copies reach pinned memory at the host's own addresses.
class FixedPages final : public Pages {
 public:
  FixedPages(const Context& context, int64_t bytes, Place place) : context_(context) {
    void* address = nullptr;
    if (place == Place::kDevice) {
      check(cudaMalloc(&address, bytes), "allocating GPU memory");
      on_device_.reset(static_cast<std::byte*>(address));
    } else {
      const cudaError_t status = cudaHostAlloc(&address, bytes, cudaHostAllocMapped);
      if (status == cudaErrorMemoryAllocation) {
        ignore(status);
        throw OutOfMemoryError(
            fmt::format("The driver would not pin {} MiB more of host memory, for what does not fit on the GPU. WSL 2 "
                        "pins less than Linux does. Raise memory_budget, or use the host's own offloading.",
                        ceil_div(bytes, 1 << 20)));
      }
      check(status, "pinning host memory");
      on_host_.reset(static_cast<std::byte*>(address));
    }
  }

  ~FixedPages() override {
    const Context::Scope scope(context_);
    const auto lock = lock_out_captures();
    ignore(cudaDeviceSynchronize());
    on_device_.reset();
    on_host_.reset();
  }

  FixedPages(const FixedPages&) = delete;
  FixedPages& operator=(const FixedPages&) = delete;

  std::byte* address() const override { return on_device_ ? on_device_.get() : on_host_.get(); }
  void move_to(Place /*place*/) override { throw InternalError("Pages that cannot move were asked to."); }
  void drop_host_memory() override {}

 private:
  Context context_;
  Owned<std::byte*, cudaFree> on_device_;
  Owned<std::byte*, cudaFreeHost> on_host_;
};

// Copies in one direction. The link carries both directions at once.
class Lane {
 public:
  void start(Queue queue, size_t ticket, std::span<const std::byte> from, void* to) {
    if (!stream_) {
      cudaStream_t stream = nullptr;
      check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
      stream_.reset(stream);
    }
    // A wait refers to the record before it, so one event marks first the copy's start and then its end.
    cudaEvent_t event = event_for(ticket);
    check(cudaEventRecord(event, stream_of(queue)), "marking the start of a copy");
    check(cudaStreamWaitEvent(stream_.get(), event), "ordering a copy after earlier kernels");
    check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyDefault, stream_.get()), "copying over the link");
    check(cudaEventRecord(event, stream_.get()), "marking the end of a copy");
  }

  void await(Queue queue, size_t ticket) {
    check(cudaStreamWaitEvent(stream_of(queue), event_for(ticket)), "ordering kernels after a copy");
  }

 private:
  cudaEvent_t event_for(size_t ticket) {
    while (events_.size() <= ticket) {
      cudaEvent_t event = nullptr;
      check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
      events_.emplace_back(event);
    }
    return events_[ticket].get();
  }

  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::vector<Owned<cudaEvent_t, cudaEventDestroy>> events_;
};

class CudaPager final : public Pager {
 public:
  // Without locations, pages cannot move.
  CudaPager(const Context& context, const std::optional<Locations>& locations)
      : context_(context),
        locations_(locations),
        page_bytes_(locations ? std::max(page_bytes_at(locations->device), page_bytes_at(locations->host))
                              : kAllocationStepBytes) {}

  int64_t page_bytes() const override { return page_bytes_; }
  bool moves_pages() const override { return locations_.has_value(); }

  int64_t free_bytes(Place place) const override {
    // Pinned memory cannot be swapped out.
    if (place == Place::kHost) return os::available_memory_bytes("/", os::Swap::kExcluded);
    const Context::Scope scope(context_);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "asking for the GPU's free memory");
    return static_cast<int64_t>(free);
  }

  // 37 MiB have been seen on a card that many processes shared.
  int64_t withheld_bytes() const override { return int64_t{46} << 20; }

  std::unique_ptr<Pages> allocate(int64_t bytes, Place place) override {
    const Context::Scope scope(context_);
    if (!locations_) return std::make_unique<FixedPages>(context_, bytes, place);
    return std::make_unique<MappedPages>(context_, *locations_, bytes, place);
  }

  void start_copy(Queue queue, Place place, size_t ticket, std::span<const std::byte> from, void* to) override {
    lane_to(place).start(queue, ticket, from, to);
  }
  void await_copy(Queue queue, Place place, size_t ticket) override { lane_to(place).await(queue, ticket); }

 private:
  // What cudaMalloc rounds a large request up to.
  static constexpr int64_t kAllocationStepBytes = 2 << 20;

  Lane& lane_to(Place place) { return place == Place::kDevice ? to_device_ : to_host_; }

  Context context_;
  std::optional<Locations> locations_;
  int64_t page_bytes_;
  Lane to_device_, to_host_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Pager> make_cuda_pager(int index) {
  const cuda::Context context(index);
  const cuda::Context::Scope scope(context);
  cuda::Locations locations{};
  locations.device.type = CU_MEM_LOCATION_TYPE_DEVICE;
  locations.device.id = index;
  locations.host.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  locations.host.id = std::max(0, cuda::device_attribute(index, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID));
  if (cuda::can_map_pages(index) && cuda::maps_host_pages(locations)) {
    return std::make_unique<cuda::CudaPager>(context, locations);
  }
  return std::make_unique<cuda::CudaPager>(context, std::nullopt);
}

}  // namespace headrace

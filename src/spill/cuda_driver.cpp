// The few parts of the driver's stable binary interface that we need are declared here, so that a build made without
// the CUDA toolkit can spill too.
#include "spill/cuda_driver.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "core/capture_lock.h"
#include "core/error.h"

namespace headrace::spill {
namespace {

constexpr int kSuccess = 0, kOutOfMemory = 2, kNotReady = 600;           // CUresult
constexpr int kHasVirtualMemory = 102, kNearestHostNode = 134;           // CUdevice_attribute
constexpr int kOnDevice = 1, kOnHostNode = 3;                            // CUmemLocationType
constexpr int kPinned = 1, kReadWrite = 3, kNoTiming = 2, kRelaxed = 2;  // Allocation, access, event and capture modes.
constexpr int kFirstVersionWithHostPages = 12020;

struct Location {  // CUmemLocation
  int type, id;
};

struct PageProperties {  // CUmemAllocationProp
  int type, handle_types;
  Location location;
  uint64_t unused[2];
};

struct Access {  // CUmemAccessDesc
  Location location;
  int flags;
};

void* find_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) {
    throw DeviceError(fmt::format("Spilling needs NVIDIA's driver 535 or later, and {} was not found in it.", name));
  }
  return function;
}

template <class... Arguments>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Arguments...)>(find_function(name))) {}

  void operator()(Arguments... arguments) const { succeeds_unless(kSuccess, arguments...); }
  void unchecked(Arguments... arguments) const noexcept { function_(arguments...); }

  // False on the one failure that the caller expects.
  bool succeeds_unless(int expected_status, Arguments... arguments) const {
    const int status = function_(arguments...);
    if (status == kSuccess || status == expected_status) return status == kSuccess;
    const char* cause = nullptr;
    Function<int, const char**>("cuGetErrorString").unchecked(status, &cause);
    throw DeviceError(fmt::format("CUDA error in Headrace's spilling allocator: {} failed: {}.", name_,
                                  cause != nullptr ? cause : "unknown error"));
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

class CudaDriver final : public Driver {
 public:
  explicit CudaDriver(int device_index) {
    Function<unsigned>("cuInit")(0);
    int version = 0;
    Function<int*>{"cuDriverGetVersion"}(&version);
    device_ = device_at(device_index);
    if (version < kFirstVersionWithHostPages || attribute(kHasVirtualMemory) == 0) {
      throw DeviceError(fmt::format(
          R"(Spilling needs virtual memory management and a driver for CUDA 12.2 or later, and "cuda:{}" (CUDA {}.{}) )"
          "lacks one of them. Update the driver, or run without spilling.",
          device_index, version / 1000, version % 1000 / 10));
    }
    host_node_ = std::max(attribute(kNearestHostNode), 0);
    Function<void**, int>("cuDevicePrimaryCtxRetain")(&context_, device_);

    // Enabling peer access, as PyTorch does before a copy between GPUs, has no effect on mapped pages.
    int device_count = 0;
    Function<int*>{"cuDeviceGetCount"}(&device_count);
    for (int index = 0; index < device_count; ++index) {
      const int peer = device_at(index);
      int reaches = 1;
      if (peer != device_) Function<int*, int, int>("cuDeviceCanAccessPeer")(&reaches, peer, device_);
      if (reaches != 0) access_.push_back({{kOnDevice, peer}, kReadWrite});
    }
  }

  int64_t total_bytes() override { return free_and_total_bytes().second; }
  int64_t free_bytes() override { return free_and_total_bytes().first; }

  std::optional<Address> reserve(int64_t bytes) override {
    const Scope scope(*this);
    Address address = 0;
    if (!reserve_.succeeds_unless(kOutOfMemory, &address, bytes, kPageBytes, 0, 0)) return std::nullopt;
    return address;
  }

  void unreserve(Range range) override { in_scope(unreserve_, range.begin, range.bytes); }

  std::optional<Memory> create_page(Place place) override {
    const Scope scope(*this);
    const Location location = place == Place::kHost ? Location{kOnHostNode, host_node_} : Location{kOnDevice, device_};
    const PageProperties properties{.type = kPinned, .location = location};
    Memory memory{};
    if (!create_.succeeds_unless(kOutOfMemory, &memory, kPageBytes, &properties, 0)) return std::nullopt;
    return memory;
  }

  void destroy_page(Memory memory) override { in_scope(release_, memory); }

  void map_page(Address address, Memory memory) override {
    const Scope scope(*this);
    map_(address, kPageBytes, 0, memory, 0);
    try {
      set_access_(address, kPageBytes, access_.data(), access_.size());
    } catch (const DeviceError&) {
      unmap_.unchecked(address, kPageBytes);
      throw;
    }
  }

  void unmap_page(Address address) override { in_scope(unmap_, address, kPageBytes); }

  void copy_page(Address from, Address to) override {
    in_scope(copy_, to, from, kPageBytes);
    synchronize();
  }

  Event record_event(Stream stream) override {
    // The stream may be another GPU's, and an event must be made in its stream's context.
    void* context = nullptr;
    in_scope(stream_context_, stream, &context);
    const Scope scope(*this, context);
    Event event{};
    create_event_(&event, kNoTiming);
    record_event_(event, stream);
    return event;
  }

  bool is_reached(Event event) override {
    const Scope scope(*this);
    return query_event_.succeeds_unless(kNotReady, event);
  }

  void destroy_event(Event event) override { in_scope(destroy_event_, event); }
  void synchronize() override {
    const auto lock = lock_out_captures();
    in_scope(synchronize_);
  }

 private:
  // Makes the context current, and lets the thread call the driver while some graph is being captured.
  class Scope {
   public:
    explicit Scope(const CudaDriver& driver, void* context = nullptr) : driver_(driver) {
      driver_.push_context_(context != nullptr ? context : driver_.context_);
      driver_.exchange_capture_mode_.unchecked(&capture_mode_);
    }
    ~Scope() {
      void* popped = nullptr;
      driver_.exchange_capture_mode_.unchecked(&capture_mode_);
      driver_.pop_context_.unchecked(&popped);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const CudaDriver& driver_;
    int capture_mode_ = kRelaxed;
  };

  void in_scope(const auto& function, auto... arguments) const {
    const Scope scope(*this);
    function(arguments...);
  }

  static int device_at(int index) {
    int device = 0;
    Function<int*, int>("cuDeviceGet")(&device, index);
    return device;
  }

  int attribute(int which) const {
    int value = 0;
    Function<int*, int, int>("cuDeviceGetAttribute")(&value, which, device_);
    return value;
  }

  std::pair<size_t, size_t> free_and_total_bytes() const {
    std::pair<size_t, size_t> bytes;
    in_scope(memory_info_, &bytes.first, &bytes.second);
    return bytes;
  }

  Function<void*> push_context_{"cuCtxPushCurrent_v2"};
  Function<void**> pop_context_{"cuCtxPopCurrent_v2"};
  Function<int*> exchange_capture_mode_{"cuThreadExchangeStreamCaptureMode"};
  Function<size_t*, size_t*> memory_info_{"cuMemGetInfo_v2"};
  Function<Address*, size_t, size_t, Address, uint64_t> reserve_{"cuMemAddressReserve"};
  Function<Address, size_t> unreserve_{"cuMemAddressFree"};
  Function<Memory*, size_t, const PageProperties*, uint64_t> create_{"cuMemCreate"};
  Function<Memory> release_{"cuMemRelease"};
  Function<Address, size_t, size_t, Memory, uint64_t> map_{"cuMemMap"};
  Function<Address, size_t, const Access*, size_t> set_access_{"cuMemSetAccess"};
  Function<Address, size_t> unmap_{"cuMemUnmap"};
  Function<Address, Address, size_t> copy_{"cuMemcpyDtoD_v2"};
  Function<Stream, void**> stream_context_{"cuStreamGetCtx"};
  Function<Event*, unsigned> create_event_{"cuEventCreate"};
  Function<Event, Stream> record_event_{"cuEventRecord"};
  Function<Event> query_event_{"cuEventQuery"};
  Function<Event> destroy_event_{"cuEventDestroy_v2"};
  Function<> synchronize_{"cuCtxSynchronize"};

  int device_ = 0, host_node_ = 0;
  void* context_ = nullptr;
  std::vector<Access> access_;
};

}  // namespace

std::unique_ptr<Driver> open_cuda_driver(int device_index) { return std::make_unique<CudaDriver>(device_index); }

}  // namespace headrace::spill

// Written from HIP's headers and sources, and not yet run on AMD hardware.
#include "spill/hip_driver.h"

#include <fmt/core.h>

#include <map>
#include <mutex>

#include "core/error.h"
#include "spill/table_driver.h"

namespace headrace::spill {
namespace {

constexpr int kOnHost = 2;  // hipMemLocationType
constexpr int64_t kTrialPages = 4;

// HIP remembers a thread's last failure, and PyTorch would blame it on its next kernel.
const char* take_error(const DriverTable& table, int status) {
  Function<>(table, "hipGetLastError").unchecked();
  return reinterpret_cast<const char* (*)(int)>(table.find("hipGetErrorString"))(status);
}

DriverTable hip_table(os::Library library) {
  return {.library = library,
          .product = "HIP",
          .requirement = "a ROCm that can map pages of host memory",
          .take_error = take_error,
          .exchange_capture_mode = "hipThreadExchangeStreamCaptureMode",
          .memory_info = "hipMemGetInfo",
          .reserve = "hipMemAddressReserve",
          .unreserve = "hipMemAddressFree",
          .create = "hipMemCreate",
          .release = "hipMemRelease",
          .map = "hipMemMap",
          .set_access = "hipMemSetAccess",
          .unmap = "hipMemUnmap",
          .copy = "hipMemcpyDtoD",
          .create_event = "hipEventCreateWithFlags",
          .record_event = "hipEventRecord",
          .query_event = "hipEventQuery",
          .destroy_event = "hipEventDestroy",
          .synchronize = "hipDeviceSynchronize"};
}

class HipDriver final : public TableDriver {
 public:
  HipDriver(os::Library library, int device_index) : TableDriver(hip_table(library)) {
    context_ = device_index;
    device_ = {kOnDevice, device_index};
    host_ = {kOnHost, 0};
    int device_count = 0;
    Function<int*>(table_, "hipGetDeviceCount")(&device_count);
    for (int peer = 0; peer < device_count; ++peer) {
      int reaches = 1;
      if (peer != device_index)
        Function<int*, int, int>(table_, "hipDeviceCanAccessPeer")(&reaches, peer, device_index);
      if (reaches != 0) allow_access(peer);
    }
  }

  // Asks for a page more, so as not to depend on HIP's honouring the alignment.
  std::optional<Address> reserve(int64_t bytes) override {
    const std::optional<Address> start = TableDriver::reserve(bytes + kPageBytes);
    if (!start) return std::nullopt;
    const Address aligned = (*start + kPageBytes - 1) / kPageBytes * kPageBytes;
    const std::scoped_lock lock(mutex_);
    starts_[aligned] = *start;
    return aligned;
  }

  void unreserve(Range range) override {
    const std::scoped_lock lock(mutex_);
    TableDriver::unreserve({starts_.extract(range.begin).mapped(), range.bytes + kPageBytes});
  }

  void fill(Address address, int value) {
    in_scope(Function<Address, int, size_t>(table_, "hipMemsetD32"), address, value, kPageBytes / sizeof(int));
    synchronize();
  }

  int first_value(Address address) const {
    int value = 0;
    in_scope(Function<int*, Address, size_t>(table_, "hipMemcpyDtoH"), &value, address, sizeof value);
    return value;
  }

 private:
  Context enter(Context context) const override {
    int earlier = 0;
    get_device_(&earlier);
    set_device_(static_cast<int>(context));
    return earlier;
  }
  void leave(Context earlier) const noexcept override { set_device_.unchecked(static_cast<int>(earlier)); }

  Context context_of(Stream stream) const override {
    int device = 0;
    stream_device_(stream, &device);
    return device;
  }

  Function<int*> get_device_{table_, "hipGetDevice"};
  Function<int> set_device_{table_, "hipSetDevice"};
  Function<Stream, int*> stream_device_{table_, "hipStreamGetDevice"};
  std::mutex mutex_;
  std::map<Address, Address> starts_;
};

// Some releases report success for what they do not do: they give the card's memory for host pages, or go on using the
// old page after an address has been mapped anew. The first would defeat spilling, and the second corrupt tensors.
class Trial {
 public:
  explicit Trial(HipDriver& driver) : driver_(driver), start_(driver.reserve(2 * kPageBytes)) {}
  ~Trial() {
    try {
      while (!mapped_.empty()) unmap_last();
      for (const Memory page : pages_) driver_.destroy_page(page);
      if (start_) driver_.unreserve({*start_, 2 * kPageBytes});
    } catch (const DeviceError&) {
      // The trial's own failure says more.
    }
  }
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // What is wrong, if anything.
  const char* find_fault() {
    if (!start_ || !create(Place::kDevice)) return "it has no memory left";
    const int64_t free_bytes = driver_.free_bytes();
    for (int64_t i = 0; i < kTrialPages; ++i) {
      if (!create(Place::kHost)) return "it gives no host pages";
    }
    if (free_bytes - driver_.free_bytes() >= kTrialPages * kPageBytes / 2) {
      return "it gives the card's memory when it is asked for host pages";
    }
    for (const int page : {0, 1}) {
      map(*start_, pages_[page]);
      driver_.fill(*start_, 1 + page);
      unmap_last();
    }
    for (const int page : {0, 1}) map(*start_ + (1 - page) * kPageBytes, pages_[page]);
    const bool holds = driver_.first_value(*start_) == 2 && driver_.first_value(*start_ + kPageBytes) == 1;
    return holds ? nullptr : "it goes on using a page after another has been mapped in its place";
  }

 private:
  bool create(Place place) {
    const std::optional<Memory> page = driver_.create_page(place);
    if (page) pages_.push_back(*page);
    return page.has_value();
  }
  void map(Address address, Memory page) {
    driver_.map_page(address, page);
    mapped_.push_back(address);
  }
  void unmap_last() {
    const Address address = mapped_.back();
    mapped_.pop_back();
    driver_.unmap_page(address);
  }

  HipDriver& driver_;
  std::optional<Address> start_;
  std::vector<Memory> pages_;
  std::vector<Address> mapped_;
};

}  // namespace

std::unique_ptr<Driver> open_hip_driver(os::Library library, int device_index) {
  auto driver = std::make_unique<HipDriver>(library, device_index);
  constexpr const char* kRemedy = "Try a later ROCm, or run without spilling.";
  const char* fault = nullptr;
  try {
    fault = Trial(*driver).find_fault();
  } catch (const DeviceError& error) {
    throw DeviceError(fmt::format("This ROCm cannot spill. {} {}", error.what(), kRemedy));
  }
  if (fault != nullptr) throw DeviceError(fmt::format("This ROCm cannot spill: {}. {}", fault, kRemedy));
  return driver;
}

}  // namespace headrace::spill

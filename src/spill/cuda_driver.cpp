#include "spill/cuda_driver.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "os/library.h"
#include "spill/table_driver.h"

namespace headrace::spill {
namespace {

constexpr int kHasVirtualMemory = 102, kNearestHostNode = 134;  // CUdevice_attribute
constexpr int kOnHostNode = 3;                                  // CUmemLocationType
constexpr int kFirstVersionWithHostPages = 12020;

const char* take_error(const DriverTable& table, int status) {
  const char* cause = nullptr;
  Function<int, const char**>(table, "cuGetErrorString").unchecked(status, &cause);
  return cause;
}

DriverTable cuda_table() {
  static const os::Library library = os::Library::load("libcuda.so.1");
  return {.library = library,
          .product = "CUDA",
          .requirement = "NVIDIA's driver 535 or later",
          .take_error = take_error,
          .exchange_capture_mode = "cuThreadExchangeStreamCaptureMode",
          .memory_info = "cuMemGetInfo_v2",
          .reserve = "cuMemAddressReserve",
          .unreserve = "cuMemAddressFree",
          .create = "cuMemCreate",
          .release = "cuMemRelease",
          .map = "cuMemMap",
          .set_access = "cuMemSetAccess",
          .unmap = "cuMemUnmap",
          .copy = "cuMemcpyDtoD_v2",
          .create_event = "cuEventCreate",
          .record_event = "cuEventRecord",
          .query_event = "cuEventQuery",
          .destroy_event = "cuEventDestroy_v2",
          .synchronize = "cuCtxSynchronize"};
}

class CudaDriver final : public TableDriver {
 public:
  explicit CudaDriver(int device_index) : TableDriver(cuda_table()) {
    Function<unsigned>(table_, "cuInit")(0);
    int version = 0;
    Function<int*>(table_, "cuDriverGetVersion")(&version);
    device_ = {kOnDevice, device_at(device_index)};
    if (version < kFirstVersionWithHostPages || attribute(kHasVirtualMemory) == 0) {
      throw DeviceError(fmt::format(
          R"(Spilling needs virtual memory management and a driver for CUDA 12.2 or later, and "cuda:{}" (CUDA {}.{}) )"
          "lacks one of them. Update the driver, or run without spilling.",
          device_index, version / 1000, version % 1000 / 10));
    }
    host_ = {kOnHostNode, std::max(attribute(kNearestHostNode), 0)};
    Function<Context*, int>(table_, "cuDevicePrimaryCtxRetain")(&context_, device_.id);

    int device_count = 0;
    Function<int*>(table_, "cuDeviceGetCount")(&device_count);
    for (int index = 0; index < device_count; ++index) {
      const int peer = device_at(index);
      int reaches = 1;
      if (peer != device_.id) Function<int*, int, int>(table_, "cuDeviceCanAccessPeer")(&reaches, peer, device_.id);
      if (reaches != 0) allow_access(peer);
    }
  }

 private:
  // Contexts are on a stack.
  Context enter(Context context) const override {
    push_context_(context);
    return context;
  }
  void leave(Context earlier) const noexcept override { pop_context_.unchecked(&earlier); }

  Context context_of(Stream stream) const override {
    Context context = 0;
    stream_context_(stream, &context);
    return context;
  }

  int device_at(int index) const {
    int device = 0;
    Function<int*, int>(table_, "cuDeviceGet")(&device, index);
    return device;
  }

  int attribute(int which) const {
    int value = 0;
    Function<int*, int, int>(table_, "cuDeviceGetAttribute")(&value, which, device_.id);
    return value;
  }

  Function<Context> push_context_{table_, "cuCtxPushCurrent_v2"};
  Function<Context*> pop_context_{table_, "cuCtxPopCurrent_v2"};
  Function<Stream, Context*> stream_context_{table_, "cuStreamGetCtx"};
};

}  // namespace

std::unique_ptr<Driver> open_cuda_driver(int device_index) { return std::make_unique<CudaDriver>(device_index); }

}  // namespace headrace::spill

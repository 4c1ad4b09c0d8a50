// Owners of the driver's addresses, memory and mappings. Each is made and destroyed with the GPU's context current.
#pragma once

#include "backends/cuda/handles.h"

namespace headrace::cuda {

// Unless `status` is success, throws DeviceError or OutOfMemoryError. `what` completes "CUDA failed while ...".
void check_driver(CUresult status, const char* what);

// Zero where the driver does not know the attribute.
int device_attribute(int device_index, CUdevice_attribute attribute);

// Forcing the oldest paths includes doing without mapped pages, so that a card that has them also tests that.
bool can_map_pages(int device_index);

int64_t page_bytes_at(const CUmemLocation& location);

class PhysicalMemory {
 public:
  PhysicalMemory(int64_t bytes, const CUmemLocation& location);
  ~PhysicalMemory() { release_(handle_); }
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;

 private:
  friend class AddressRange;

  decltype(&cuMemRelease) release_ = HEADRACE_DRIVER_FUNCTION(cuMemRelease);
  CUmemGenericAllocationHandle handle_ = 0;
};

// Addresses that show one PhysicalMemory of their own size at a time.
class AddressRange {
 public:
  AddressRange(int64_t bytes, const CUmemLocation& device);
  ~AddressRange();
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;

  std::byte* base() const { return reinterpret_cast<std::byte*>(base_); }  // NOLINT(performance-no-int-to-ptr)
  // In place of what they showed before, which no queued work may still use.
  void show(const PhysicalMemory& memory);

 private:
  decltype(&cuMemUnmap) unmap_ = HEADRACE_DRIVER_FUNCTION(cuMemUnmap);
  decltype(&cuMemAddressFree) free_ = HEADRACE_DRIVER_FUNCTION(cuMemAddressFree);
  CUdeviceptr base_ = 0;
  int64_t bytes_;
  CUmemLocation device_;
  bool mapped_ = false;
};

}  // namespace headrace::cuda

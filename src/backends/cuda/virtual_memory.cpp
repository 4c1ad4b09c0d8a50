#include "backends/cuda/virtual_memory.h"

#include <fmt/core.h>

#include <utility>

#include "core/error.h"

namespace headrace::cuda {
namespace {

CUmemAllocationProp properties_at(const CUmemLocation& location) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = location;
  return properties;
}

}  // namespace

void check_driver(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* cause = nullptr;
  HEADRACE_DRIVER_FUNCTION(cuGetErrorString)(status, &cause);
  const std::string message = fmt::format("CUDA failed while {}: {}.", what, cause ? cause : "unknown error");
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemoryError(message);
  throw DeviceError(message);
}

int device_attribute(int device_index, CUdevice_attribute attribute) {
  CUdevice device = 0;
  int value = 0;
  check_driver(HEADRACE_DRIVER_FUNCTION(cuDeviceGet)(&device, device_index), "finding the GPU");
  return HEADRACE_DRIVER_FUNCTION(cuDeviceGetAttribute)(&value, attribute, device) == CUDA_SUCCESS ? value : 0;
}

bool can_map_pages(int device_index) {
  return device_attribute(device_index, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0 && !forces_sm80();
}

int64_t page_bytes_at(const CUmemLocation& location) {
  const CUmemAllocationProp properties = properties_at(location);
  size_t bytes = 0;
  check_driver(
      HEADRACE_DRIVER_FUNCTION(cuMemGetAllocationGranularity)(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      "asking for the page size");
  return static_cast<int64_t>(bytes);
}

PhysicalMemory::PhysicalMemory(int64_t bytes, const CUmemLocation& location) {
  const CUmemAllocationProp properties = properties_at(location);
  check_driver(HEADRACE_DRIVER_FUNCTION(cuMemCreate)(&handle_, bytes, &properties, 0),
               location.type == CU_MEM_LOCATION_TYPE_DEVICE ? "allocating GPU memory" : "pinning host memory");
}

AddressRange::AddressRange(int64_t bytes, const CUmemLocation& device) : bytes_(bytes), device_(device) {
  check_driver(HEADRACE_DRIVER_FUNCTION(cuMemAddressReserve)(&base_, bytes, 0, 0, 0), "reserving addresses");
}

AddressRange::~AddressRange() {
  if (mapped_) unmap_(base_, bytes_);
  free_(base_, bytes_);
}

void AddressRange::show(const PhysicalMemory& memory) {
  if (std::exchange(mapped_, false)) check_driver(unmap_(base_, bytes_), "unmapping pages");
  check_driver(HEADRACE_DRIVER_FUNCTION(cuMemMap)(base_, bytes_, 0, memory.handle_, 0), "mapping pages");
  mapped_ = true;
  // Copies need only the GPU's access. The CPU's to host pages would take as long to grant and revoke as two copies.
  const CUmemAccessDesc access{device_, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check_driver(HEADRACE_DRIVER_FUNCTION(cuMemSetAccess)(base_, bytes_, &access, 1), "opening pages to the GPU");
}

}  // namespace headrace::cuda

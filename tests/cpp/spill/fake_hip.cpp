#include "fake_hip.h"

// Whoever builds without ROCm's headers, which come with Triton, leaves these tests out.
#if __has_include(<hip/hip_runtime_api.h>)
#include <gtest/gtest.h>
#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include <bit>

using namespace headrace::spill;

namespace {

FakeHip* hip = nullptr;
constexpr Address kMisalignment = 4096;

Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

FakeDriver& card() {
  EXPECT_EQ(hip->current_device, FakeHip::kDevice);
  return hip->card;
}

hipError_t fail(hipError_t error) {
  hip->last_error = error;
  return error;
}

}  // namespace

FakeHip::FakeHip(int64_t card_bytes) : card(card_bytes) { hip = this; }
FakeHip::~FakeHip() { hip = nullptr; }

// NOLINTBEGIN: the names are HIP's.
const char* hipGetErrorString(hipError_t error) { return error == hipErrorInvalidValue ? "invalid argument" : "other"; }
hipError_t hipGetLastError() { return static_cast<hipError_t>(std::exchange(hip->last_error, 0)); }
hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
hipError_t hipDeviceCanAccessPeer(int* reaches, int, int) { return *reaches = 0, hipSuccess; }
hipError_t hipGetDevice(int* device) { return *device = hip->current_device, hipSuccess; }
hipError_t hipSetDevice(int device) { return hip->current_device = device, hipSuccess; }
hipError_t hipStreamGetDevice(hipStream_t, hipDevice_t* device) { return *device = FakeHip::kDevice, hipSuccess; }
hipError_t hipDeviceSynchronize() { return card().synchronize(), hipSuccess; }

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  static hipStreamCaptureMode current = hipStreamCaptureModeGlobal;
  std::swap(*mode, current);
  EXPECT_TRUE(current == hipStreamCaptureModeRelaxed || *mode == hipStreamCaptureModeRelaxed);
  return hipSuccess;
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  *free = card().free_bytes();
  *total = card().total_bytes();
  return hipSuccess;
}

// It ignores the alignment.
hipError_t hipMemAddressReserve(void** start, size_t bytes, size_t, void* wish, unsigned long long flags) {
  EXPECT_TRUE(wish == nullptr && flags == 0);
  const Range region{*card().reserve(bytes + kPageBytes), static_cast<int64_t>(bytes + kPageBytes)};
  hip->regions[region.begin + kMisalignment] = region;
  *start = reinterpret_cast<void*>(region.begin + kMisalignment);
  return hipSuccess;
}

hipError_t hipMemAddressFree(void* start, size_t bytes) {
  const Range region = hip->regions.at(address_of(start));
  EXPECT_EQ(bytes + kPageBytes, region.bytes);
  return card().unreserve(region), hipSuccess;
}

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t* handle, size_t bytes, const hipMemAllocationProp* properties,
                        unsigned long long flags) {
  const bool on_host = properties->location.type == hipMemLocationTypeHost;
  const bool is_valid = bytes == kPageBytes && flags == 0 && properties->type == hipMemAllocationTypePinned &&
                        properties->requestedHandleType == hipMemHandleTypeNone &&
                        properties->win32HandleMetaData == nullptr && properties->allocFlags.usage == 0 &&
                        (on_host || properties->location.type == hipMemLocationTypeDevice) &&
                        properties->location.id == (on_host ? 0 : FakeHip::kDevice);
  if (!is_valid || (on_host && hip->refuses_host_pages)) return fail(hipErrorInvalidValue);
  const auto page = card().create_page(on_host && !hip->puts_host_pages_on_card ? Place::kHost : Place::kDevice);
  if (!page) return fail(hipErrorOutOfMemory);
  return *handle = std::bit_cast<hipMemGenericAllocationHandle_t>(*page), hipSuccess;
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t handle) {
  return card().destroy_page(std::bit_cast<Memory>(handle)), hipSuccess;
}

hipError_t hipMemMap(void* start, size_t bytes, size_t offset, hipMemGenericAllocationHandle_t handle,
                     unsigned long long flags) {
  EXPECT_TRUE(bytes == kPageBytes && offset == 0 && flags == 0 && address_of(start) % kPageBytes == 0);
  Memory page = std::bit_cast<Memory>(handle);
  // Only the first replacement goes unheeded, since the fake card maps no page twice.
  if (const auto [first, is_new] = hip->first_page_at.emplace(address_of(start), page); !is_new) {
    if (std::exchange(hip->keeps_old_pages, false)) page = first->second;
  }
  return card().map_page(address_of(start), page), hipSuccess;
}

hipError_t hipMemSetAccess(void*, size_t bytes, const hipMemAccessDesc* access, size_t count) {
  const bool is_valid = bytes == kPageBytes && count == 1 && access->location.type == hipMemLocationTypeDevice &&
                        access->location.id == FakeHip::kDevice && access->flags == hipMemAccessFlagsProtReadWrite;
  return is_valid ? hipSuccess : fail(hipErrorInvalidValue);
}

hipError_t hipMemUnmap(void* start, size_t) { return card().unmap_page(address_of(start)), hipSuccess; }

hipError_t hipMemcpyDtoD(hipDeviceptr_t to, hipDeviceptr_t from, size_t) {
  return card().copy_page(address_of(from), address_of(to)), hipSuccess;
}

hipError_t hipMemsetD32(hipDeviceptr_t start, int value, size_t count) {
  return card().write({address_of(start), static_cast<int64_t>(4 * count)}, value), hipSuccess;
}

hipError_t hipMemcpyDtoH(void* to, hipDeviceptr_t from, size_t) {
  int& value = *static_cast<int*>(to) = 0;
  while (!card().holds({address_of(from), 1}, value)) ++value;
  return hipDeviceSynchronize();
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  EXPECT_EQ(flags, hipEventDisableTiming);
  return *event = reinterpret_cast<hipEvent_t>(new Event), hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return *reinterpret_cast<Event*>(event) = card().record_event(stream), hipSuccess;
}

hipError_t hipEventQuery(hipEvent_t event) {
  return card().is_reached(*reinterpret_cast<Event*>(event)) ? hipSuccess : fail(hipErrorNotReady);
}

hipError_t hipEventDestroy(hipEvent_t event) {
  card().destroy_event(*reinterpret_cast<Event*>(event));
  return delete reinterpret_cast<Event*>(event), hipSuccess;
}
// NOLINTEND
#endif

#include "spill/table_driver.h"

#include <fmt/core.h>

#include "core/capture_lock.h"
#include "core/error.h"

namespace headrace::spill {
namespace {

constexpr int kSuccess = 0, kOutOfMemory = 2, kNotReady = 600;  // CUresult, hipError_t
constexpr int kPinned = 1, kNoTiming = 2;                       // An allocation's type, and an event's flag.

}  // namespace

void* DriverTable::find(const char* name) const {
  void* function = library.find(name);
  if (function == nullptr) {
    throw DeviceError(fmt::format("Spilling needs {}, and {} was not found in it.", requirement, name));
  }
  return function;
}

bool DriverTable::check(const char* name, int status, int expected_status) const {
  if (status == kSuccess) return true;
  const char* cause = take_error(*this, status);
  if (status == expected_status) return false;
  throw DeviceError(fmt::format("{} error in Headrace's spilling allocator: {} failed: {}.", product, name,
                                cause != nullptr ? cause : "unknown error"));
}

std::optional<Address> TableDriver::reserve(int64_t bytes) {
  const Scope scope(*this, context_);
  Address address = 0;
  if (!reserve_.succeeds_unless(kOutOfMemory, &address, bytes, kPageBytes, 0, 0)) return std::nullopt;
  return address;
}

std::optional<Memory> TableDriver::create_page(Place place) {
  const Scope scope(*this, context_);
  const PageProperties properties{.type = kPinned, .location = place == Place::kHost ? host_ : device_};
  Memory memory{};
  if (!create_.succeeds_unless(kOutOfMemory, &memory, kPageBytes, &properties, 0)) return std::nullopt;
  return memory;
}

void TableDriver::map_page(Address address, Memory memory) {
  const Scope scope(*this, context_);
  map_(address, kPageBytes, 0, memory, 0);
  try {
    set_access_(address, kPageBytes, access_.data(), access_.size());
  } catch (const DeviceError&) {
    unmap_.unchecked(address, kPageBytes);
    throw;
  }
}

void TableDriver::copy_page(Address from, Address to) {
  in_scope(copy_, to, from, kPageBytes);
  synchronize();
}

Event TableDriver::record_event(Stream stream) {
  // The stream may be another GPU's, and an event must be made in its stream's context.
  Context context = 0;
  in_scope([&] { context = context_of(stream); });
  const Scope scope(*this, context);
  Event event{};
  create_event_(&event, kNoTiming);
  record_event_(event, stream);
  return event;
}

bool TableDriver::is_reached(Event event) {
  const Scope scope(*this, context_);
  return query_event_.succeeds_unless(kNotReady, event);
}

void TableDriver::synchronize() {
  const auto lock = lock_out_captures();
  in_scope(synchronize_);
}

std::pair<int64_t, int64_t> TableDriver::free_and_total_bytes() const {
  std::pair<size_t, size_t> bytes;
  in_scope(memory_info_, &bytes.first, &bytes.second);
  return bytes;
}

}  // namespace headrace::spill

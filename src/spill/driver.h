// What the spilling allocator needs from one GPU's driver: virtual memory, events and a way to wait.
#pragma once

#include <cstdint>
#include <optional>

namespace headrace::spill {

using Address = uint64_t;
using Stream = void*;
enum class Memory : uint64_t {};
enum class Event : uintptr_t {};
enum class Place { kDevice, kHost };

struct Range {
  Address begin = 0;
  int64_t bytes = 0;

  Address end() const { return begin + bytes; }
  bool operator<(const Range& other) const { return begin != other.begin ? begin < other.begin : bytes < other.bytes; }
};

// The unit of placement. A multiple of every driver's granularity, and large enough that mapping a GiB takes few calls.
constexpr int64_t kPageBytes = int64_t{16} << 20;

// Running out of memory gives an empty result; any other failure throws DeviceError. Any thread may call.
class Driver {
 public:
  virtual ~Driver() = default;

  virtual int64_t total_bytes() = 0;
  virtual int64_t free_bytes() = 0;

  // Addresses with no memory behind them, aligned to a page.
  virtual std::optional<Address> reserve(int64_t bytes) = 0;
  virtual void unreserve(Range range) = 0;

  virtual std::optional<Memory> create_page(Place place) = 0;
  virtual void destroy_page(Memory memory) = 0;
  virtual void map_page(Address address, Memory memory) = 0;
  // No queued work may use the page.
  virtual void unmap_page(Address address) = 0;
  // Returns when the copy is complete.
  virtual void copy_page(Address from, Address to) = 0;

  virtual Event record_event(Stream stream) = 0;
  virtual bool is_reached(Event event) = 0;
  virtual void destroy_event(Event event) = 0;
  // Waits for every stream. Not allowed while a graph is being captured.
  virtual void synchronize() = 0;
};

}  // namespace headrace::spill

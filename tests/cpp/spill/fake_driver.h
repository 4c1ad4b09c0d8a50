// A GPU made of bookkeeping. It fails the test on anything that would fault or lose data on a real one.
#pragma once

#include <map>
#include <set>

#include "spill/driver.h"

namespace headrace::spill {

class FakeDriver final : public Driver {
 public:
  explicit FakeDriver(int64_t card_bytes) : card_bytes_(card_bytes) {}

  int64_t total_bytes() override { return card_bytes_; }
  int64_t free_bytes() override { return card_bytes_ - foreign_bytes - page_count(Place::kDevice) * kPageBytes; }
  std::optional<Address> reserve(int64_t bytes) override;
  void unreserve(Range range) override;
  std::optional<Memory> create_page(Place place) override;
  void destroy_page(Memory memory) override;
  void map_page(Address address, Memory memory) override;
  void unmap_page(Address address) override;
  void copy_page(Address from, Address to) override;
  Event record_event(Stream stream) override;
  bool is_reached(Event event) override;
  void destroy_event(Event event) override;
  void synchronize() override;

  // These two stand for kernels, which stay queued until the next synchronize. They touch the range's first byte in
  // each page.
  void write(Range range, int value);
  bool holds(Range range, int value);

  void finish(Stream stream);
  int64_t page_count(Place place) const;
  int64_t pages_behind(Range range, Place place) const;
  int64_t region_count() const { return std::ssize(regions_); }
  int64_t event_count() const { return std::ssize(events_); }

  int64_t foreign_bytes = 0;
  // Refuses new device pages though free_bytes says otherwise, as when another program was faster.
  bool is_card_taken = false;
  bool is_capturing = false;
  int64_t call_count = 0, host_pages_created = 0;

 private:
  struct Page {
    Place place;
    std::map<int64_t, int> value_at;
    bool is_mapped = false, is_busy = false;
  };

  struct EventState {
    Stream stream;
    bool is_reached = false;
  };

  int& touch(Address address);

  int64_t card_bytes_;
  Address next_address_ = 64 * kPageBytes;
  uint64_t next_handle_ = 1;
  std::set<Range> regions_;
  std::map<Memory, Page> pages_;
  std::map<Address, Memory> memory_at_;
  std::map<Event, EventState> events_;
};

}  // namespace headrace::spill

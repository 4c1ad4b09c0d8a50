#include "fake_driver.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace headrace::spill {
namespace {

Address page_of(Address address) { return address / kPageBytes * kPageBytes; }

}  // namespace

std::optional<Address> FakeDriver::reserve(int64_t bytes) {
  ++call_count;
  EXPECT_EQ(bytes % kPageBytes, 0);
  const Range region{next_address_, bytes};
  regions_.insert(region);
  next_address_ = region.end();
  return region.begin;
}

void FakeDriver::unreserve(Range range) {
  EXPECT_EQ(regions_.erase(range), 1U);
  EXPECT_TRUE(memory_at_.lower_bound(range.begin) == memory_at_.lower_bound(range.end())) << "still mapped";
}

std::optional<Memory> FakeDriver::create_page(Place place) {
  ++call_count;
  if (place == Place::kDevice && (is_card_taken || free_bytes() < kPageBytes)) return std::nullopt;
  if (place == Place::kHost) ++host_pages_created;
  return pages_.emplace(Memory{next_handle_++}, Page{place}).first->first;
}

void FakeDriver::destroy_page(Memory memory) {
  EXPECT_FALSE(pages_.at(memory).is_mapped);
  pages_.erase(memory);
}

void FakeDriver::map_page(Address address, Memory memory) {
  ++call_count;
  EXPECT_TRUE(std::ranges::any_of(regions_, [&](Range each) { return each.begin <= address && address < each.end(); }));
  EXPECT_FALSE(std::exchange(pages_.at(memory).is_mapped, true));
  EXPECT_TRUE(memory_at_.emplace(address, memory).second);
}

void FakeDriver::unmap_page(Address address) {
  ++call_count;
  Page& page = pages_.at(memory_at_.at(address));
  EXPECT_FALSE(page.is_busy) << "unmapped under a queued kernel";
  page.is_mapped = false;
  memory_at_.erase(address);
}

void FakeDriver::copy_page(Address from, Address to) {
  const Page& source = pages_.at(memory_at_.at(from));
  EXPECT_FALSE(source.is_busy) << "copied under a queued kernel";
  pages_.at(memory_at_.at(to)).value_at = source.value_at;
}

Event FakeDriver::record_event(Stream stream) {
  EXPECT_FALSE(is_capturing);
  return events_.emplace(Event{next_handle_++}, EventState{stream}).first->first;
}

bool FakeDriver::is_reached(Event event) {
  EXPECT_FALSE(is_capturing);
  return events_.at(event).is_reached;
}

void FakeDriver::destroy_event(Event event) { EXPECT_EQ(events_.erase(event), 1U); }

void FakeDriver::synchronize() {
  ++call_count;
  EXPECT_FALSE(is_capturing);
  for (auto& [memory, page] : pages_) page.is_busy = false;
  for (auto& [event, state] : events_) state.is_reached = true;
}

int& FakeDriver::touch(Address address) {
  Page& page = pages_.at(memory_at_.at(page_of(address)));
  page.is_busy = true;
  return page.value_at[static_cast<int64_t>(address % kPageBytes)];
}

void FakeDriver::write(Range range, int value) {
  for (Address at = range.begin; at < range.end(); at = page_of(at) + kPageBytes) touch(at) = value;
}

bool FakeDriver::holds(Range range, int value) {
  for (Address at = range.begin; at < range.end(); at = page_of(at) + kPageBytes) {
    if (touch(at) != value) return false;
  }
  return true;
}

void FakeDriver::finish(Stream stream) {
  for (auto& [event, state] : events_) state.is_reached |= state.stream == stream;
}

int64_t FakeDriver::page_count(Place place) const {
  return std::ranges::count_if(pages_, [&](const auto& entry) { return entry.second.place == place; });
}

int64_t FakeDriver::pages_behind(Range range, Place place) const {
  int64_t count = 0;
  for (Address at = page_of(range.begin); at < range.end(); at += kPageBytes) {
    if (pages_.at(memory_at_.at(at)).place == place) ++count;
  }
  return count;
}

}  // namespace headrace::spill

#include "spill/page_table.h"

#include <algorithm>

#include "core/error.h"

namespace headrace::spill {
namespace {

Address page_of(Address address) { return address - address % kPageBytes; }

}  // namespace

PageTable::Pages::iterator PageTable::page_from(Address address) {
  std::optional<Pages::iterator>& recent = recent_pages_[address / kPageBytes % recent_pages_.size()];
  if (recent && (*recent)->first == page_of(address)) return *recent;
  const auto found = pages_.lower_bound(page_of(address));
  if (found != pages_.end() && found->first == page_of(address)) recent = found;
  return found;
}

bool PageTable::back(Range range, SizeClass size_class, Fallback fallback, bool may_wait) {
  // An idle host page holds nothing worth keeping, so a device page can replace it without a copy.
  std::vector<Address> missing, replaceable;
  auto next = page_from(range.begin);
  for (Address address = page_of(range.begin); address < range.end(); address += kPageBytes) {
    if (next == pages_.end() || next->first != address) {
      missing.push_back(address);
      continue;
    }
    if (may_wait && next->second.place == Place::kHost && next->second.users == 0) replaceable.push_back(address);
    ++next;
  }
  if (missing.empty() && replaceable.empty()) return true;

  has_waited_ = false;
  const Time idle_since = may_wait ? Time::max() : Time::min();
  Supply device = supply(Place::kDevice, size_class, range, idle_since);
  const auto host_supply = [&] { return supply(Place::kHost, size_class, range, idle_since); };
  // Checked ahead, so that a hopeless request does not first pin all the host's memory.
  const int64_t shortfall = std::ssize(missing) - count(device);
  if (shortfall > 0 && (fallback == Fallback::kNone || shortfall > count(host_supply()))) return false;

  auto unbacked = missing.begin();
  const auto fill_from = [&](Supply& source) {
    for (; unbacked != missing.end(); ++unbacked) {
      const std::optional<Memory> memory = take(source);
      if (!memory) return false;
      map(*unbacked, {*memory, source.place, size_class});
    }
    return true;
  };
  if (!fill_from(device)) {
    Supply host = host_supply();
    return fallback == Fallback::kHost && fill_from(host);
  }
  for (const Address address : replaceable) {
    const std::optional<Memory> memory = take(device);
    if (!memory) break;
    put_away(unmap(address).memory, Place::kHost);
    map(address, {*memory, Place::kDevice, size_class});
  }
  return true;
}

void PageTable::add_user(Range range) {
  for (auto at = page_from(range.begin); at != pages_.end() && at->first < range.end(); ++at) {
    if (Page& page = at->second; page.users++ == 0 && page.place == Place::kHost) count_page(page, 1);
  }
}

void PageTable::remove_user(Range range, Time now) {
  for (auto at = page_from(range.begin); at != pages_.end() && at->first < range.end(); ++at) {
    Page& page = at->second;
    page.idle_since = now;
    if (--page.users == 0 && page.place == Place::kHost) count_page(page, -1);
  }
}

void PageTable::release_idle() {
  has_waited_ = false;
  for (auto next = pages_.begin(); next != pages_.end();) {
    const auto [address, page] = *next++;
    if (page.users == 0) destroy(unmap(address).memory, page.place);
  }
  for (; !spare_host_pages_.empty(); spare_host_pages_.pop_back()) destroy(spare_host_pages_.back(), Place::kHost);
}

void PageTable::move_back(Time idle_since, int64_t kept_bytes) {
  has_waited_ = false;
  std::vector<Address> spilled;
  for (const auto& [address, page] : pages_) {
    if (page.place == Place::kHost && page.users > 0) spilled.push_back(address);
  }
  if (spilled.empty()) return;
  Supply device = supply(Place::kDevice, SizeClass::kLarge, {}, idle_since);
  for (const Address address : spilled) {
    if (count(device) * kPageBytes <= kept_bytes || !move(address, device)) return;
    statistics_.moved_back_bytes += kPageBytes;
  }
}

void PageTable::move_out(int64_t bytes) {
  has_waited_ = false;
  for (const Address address : supply(Place::kDevice, SizeClass::kLarge).idle) {
    destroy(unmap(address).memory, Place::kDevice);
  }
  const int64_t wanted = (bytes + kHeadroomBytes - driver_.free_bytes() + kPageBytes - 1) / kPageBytes;
  std::vector<Address> movable;
  for (const auto& [address, page] : pages_) {
    if (page.place == Place::kDevice && page.size_class == SizeClass::kLarge) movable.push_back(address);
  }
  Supply host = supply(Place::kHost, SizeClass::kLarge);
  if (wanted > std::min<int64_t>(std::ssize(movable), count(host))) return;
  for (int64_t moved = 0; moved < wanted && move(movable.back(), host); ++moved) movable.pop_back();
}

void PageTable::move_out(std::span<const Address> addresses, int64_t bytes) {
  has_waited_ = false;
  Supply host = supply(Place::kHost, SizeClass::kLarge);
  for (const Address address : addresses) {
    if (pages_.at(address).place == Place::kHost) continue;
    if (bytes <= 0 || !move(address, host)) return;
    bytes -= kPageBytes;
  }
}

int64_t PageTable::obtainable_bytes(Place place) { return count(supply(place, SizeClass::kLarge)) * kPageBytes; }

PageTable::Supply PageTable::supply(Place place, SizeClass size_class, Range except, Time idle_since) {
  Supply supply{place};
  if (place == Place::kHost) {
    supply.creatable = host_.room_pages();
  } else {
    // Small blocks are few and touched by every kernel, so they may have half of the headroom.
    const int64_t headroom_bytes = size_class == SizeClass::kSmall ? kHeadroomBytes / 2 : kHeadroomBytes;
    const int64_t free_pages = (driver_.free_bytes() - headroom_bytes) / kPageBytes;
    supply.creatable = std::max<int64_t>(std::min(free_pages, device_limit_pages_ - device_pages_), 0);
  }
  for (const auto& [address, page] : pages_) {
    const bool is_excepted = address >= page_of(except.begin) && address < except.end();
    if (page.users == 0 && page.place == place && page.idle_since <= idle_since && !is_excepted) {
      supply.idle.push_back(address);
    }
  }
  return supply;
}

int64_t PageTable::count(const Supply& supply) const {
  return supply.creatable + std::ssize(supply.idle) +
         (supply.place == Place::kHost ? std::ssize(spare_host_pages_) : 0);
}

std::optional<Memory> PageTable::take(Supply& supply) {
  const bool on_host = supply.place == Place::kHost;
  if (on_host && !spare_host_pages_.empty()) {
    const Memory memory = spare_host_pages_.back();
    spare_host_pages_.pop_back();
    return memory;
  }
  // A new device page is cheaper than the wait for an idle one; on the host it is the other way round.
  if (supply.creatable > 0 && (!on_host || supply.idle.empty())) {
    const std::optional<Memory> memory = create(supply.place);
    supply.creatable = memory ? supply.creatable - 1 : 0;
    if (memory) return memory;
  }
  if (supply.idle.empty()) return std::nullopt;
  const Address address = supply.idle.back();
  supply.idle.pop_back();
  return unmap(address).memory;
}

std::optional<Memory> PageTable::create(Place place) {
  const std::optional<Memory> memory = driver_.create_page(place);
  if (!memory) return std::nullopt;
  if (place == Place::kHost && !host_.take_page()) {  // Another GPU was faster.
    driver_.destroy_page(*memory);
    return std::nullopt;
  }
  if (place == Place::kDevice) ++device_pages_;
  ++statistics_.pages_created;
  return memory;
}

void PageTable::destroy(Memory memory, Place place) {
  driver_.destroy_page(memory);
  ++statistics_.pages_destroyed;
  if (place == Place::kHost) return host_.return_page();
  --device_pages_;
}

void PageTable::put_away(Memory memory, Place place) {
  if (place == Place::kHost) return spare_host_pages_.push_back(memory);
  destroy(memory, place);
}

void PageTable::map(Address address, const Page& page) {
  try {
    driver_.map_page(address, page.memory);
  } catch (const DeviceError&) {
    put_away(page.memory, page.place);
    throw;
  }
  pages_.emplace(address, page);
  if (page.place == Place::kDevice || page.users > 0) count_page(page, 1);
}

PageTable::Page PageTable::unmap(Address address) {
  wait_once();
  driver_.unmap_page(address);
  recent_pages_[address / kPageBytes % recent_pages_.size()].reset();
  const Page page = pages_.extract(address).mapped();
  if (page.place == Place::kDevice || page.users > 0) count_page(page, -1);
  return page;
}

bool PageTable::move(Address address, Supply& destination) {
  if (!staging_address_) staging_address_ = driver_.reserve(kPageBytes);
  const std::optional<Memory> memory = staging_address_ ? take(destination) : std::nullopt;
  if (!memory) return false;
  wait_once();
  driver_.map_page(*staging_address_, *memory);
  driver_.copy_page(address, *staging_address_);
  driver_.unmap_page(*staging_address_);
  const Page old = unmap(address);
  map(address, {*memory, destination.place, old.size_class, old.users});
  put_away(old.memory, old.place);
  return true;
}

void PageTable::count_page(const Page& page, int sign) {
  statistics_.pages.add(page.size_class, sign);
  statistics_.reserved_bytes.add(page.size_class, sign * kPageBytes);
  if (page.place == Place::kHost) statistics_.spilled_bytes.add(page.size_class, sign * kPageBytes);
}

void PageTable::wait_once() {
  if (has_waited_) return;
  driver_.synchronize();
  ++statistics_.synchronizations;
  has_waited_ = true;
}

}  // namespace headrace::spill

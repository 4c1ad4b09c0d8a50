#include "spill/allocator.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace headrace::spill {
namespace {

// Both as in PyTorch's own allocator: kernels count on its alignment, and its statistics on its size classes.
constexpr int64_t kAlignmentBytes = 512;
constexpr int64_t kLargestSmallBytes = 1 << 20;
constexpr int64_t kSmallRegionBytes = 16 * kPageBytes;

int64_t rounded_up(int64_t bytes, int64_t step) { return (bytes + step - 1) / step * step; }

}  // namespace

Allocator::Allocator(int device_index, Driver& driver, HostBudget& host, Listeners listeners)
    : device_index_(device_index),
      driver_(driver),
      host_(host),
      listeners_(std::move(listeners)),
      total_bytes_(driver.total_bytes()),
      pages_(driver, host, statistics_) {}

Address Allocator::allocate(int64_t bytes, Stream stream) {
  if (bytes == 0) return 0;
  const std::lock_guard lock(mutex_);
  if (bytes < 0 || bytes - total_bytes_ > host_.limit_bytes()) refuse(bytes);
  collect_waiting_blocks();

  const HeapKey key{pool_of(stream), stream, bytes <= kLargestSmallBytes ? SizeClass::kSmall : SizeClass::kLarge};
  Heap& heap = heaps_[key];
  const int64_t block_bytes = rounded_up(bytes, kAlignmentBytes);
  std::optional<Range> range = place(heap, block_bytes, key.size_class, Fallback::kNone);
  if (!range) {
    // Waiting for other streams to let go of their blocks is quicker than spilling.
    finish_waiting_blocks();
    // Once tensors have spilled, others' memory is left alone: they would only spill more to get it back.
    if (captures_.empty() && statistics_.spilled_bytes.all.current == 0) {
      listeners_.on_card_full(block_bytes + PageTable::kHeadroomBytes);
    }
    range = place(heap, block_bytes, key.size_class, Fallback::kHost);
  }
  if (!range) refuse(bytes);

  const int64_t spilled_before = statistics_.spilled_bytes.all.current;
  pages_.add_user(*range);
  if (key.pool != PoolId{} && pools_[key.pool].used_ranges.insert(*range).second) pages_.add_user(*range);
  const bool has_spilled = statistics_.spilled_bytes.all.current > spilled_before;
  spare_blocks_.insert(blocks_, {range->begin, Block{*range, bytes, key, &heap, young_.next_number(), has_spilled}});
  if (key.size_class == SizeClass::kLarge && young_.add(block_bytes)) listeners_.on_move_due();
  for (Gauges* count : {&statistics_.blocks, &statistics_.active_blocks}) count->add(key.size_class, 1);
  for (Gauges* sum : {&statistics_.block_bytes, &statistics_.active_bytes}) sum->add(key.size_class, block_bytes);
  statistics_.requested_bytes.add(key.size_class, bytes);

  if (has_spilled) listeners_.on_spill();
  remind_of_spilled_blocks();
  return range->begin;
}

void Allocator::free(Address address) {
  const std::lock_guard lock(mutex_);
  auto entry = blocks_.extract(address);
  if (!entry) return;
  Block& block = entry.mapped();
  statistics_.blocks.add(block.key.size_class, -1);
  statistics_.block_bytes.add(block.key.size_class, -block.range.bytes);
  if (block.other_streams.empty()) {
    recycle(block);
  } else {
    waiting_blocks_.push_back(std::move(block));
    // An event recorded during a capture would become part of the graph.
    if (captures_.empty()) record_events(waiting_blocks_.back());
  }
  spare_blocks_.keep(std::move(entry));
  remind_of_spilled_blocks();
}

bool Allocator::record_stream(Address address, Stream stream) {
  const std::lock_guard lock(mutex_);
  const auto entry = blocks_.find(address);
  if (entry == blocks_.end()) return false;
  std::vector<Stream>& streams = entry->second.other_streams;
  if (stream != entry->second.key.stream && std::ranges::count(streams, stream) == 0) streams.push_back(stream);
  return true;
}

void Allocator::begin_capture(PoolId pool, std::function<bool(Stream)> filter) {
  const std::lock_guard lock(mutex_);
  ++pools_[pool].graph_count;
  captures_.push_back({pool, std::move(filter)});
}

void Allocator::end_capture(PoolId pool) {
  const std::lock_guard lock(mutex_);
  const auto capture = std::ranges::find(captures_, pool, &Capture::pool);
  if (capture != captures_.end()) captures_.erase(capture);
}

void Allocator::release_pool(PoolId pool) {
  const std::lock_guard lock(mutex_);
  const auto entry = pools_.find(pool);
  if (entry == pools_.end() || --entry->second.graph_count > 0) return;
  for (const Range range : entry->second.used_ranges) pages_.remove_user(range, listeners_.now());
  pools_.erase(entry);
  // A capture that failed may never have been ended.
  std::erase_if(captures_, [&](const Capture& capture) { return capture.pool == pool; });
}

void Allocator::empty_cache() {
  const std::lock_guard lock(mutex_);
  if (!captures_.empty()) return;
  finish_waiting_blocks();
  pages_.release_idle();
  young_.forget();
  std::erase_if(heaps_, [&](const auto& entry) {
    if (!entry.second.is_unused() || pools_.contains(entry.first.pool)) return false;
    for (const Range region : entry.second.regions()) driver_.unreserve(region);
    return true;
  });
}

void Allocator::rebalance() {
  const std::lock_guard lock(mutex_);
  if (!captures_.empty()) return;
  collect_waiting_blocks();
  const Time now = listeners_.now();
  const int64_t reserve_bytes = young_.reserve_bytes(now);
  const int64_t lacking_bytes = reserve_bytes > 0 ? reserve_bytes - pages_.obtainable_bytes(Place::kDevice) : 0;
  if (lacking_bytes > 0) return pages_.move_out(resting_pages(), lacking_bytes);
  // The margin keeps pages from going to and fro.
  pages_.move_back(now - kCalmTime, reserve_bytes + young_.wanted_bytes() / 4);
}

std::vector<Address> Allocator::resting_pages() const {
  struct Filling {
    int64_t bytes = 0, newest_number = 0;
  };
  std::map<Address, Filling> fillings;
  for (const auto& [begin, block] : blocks_) {
    if (block.key.size_class != SizeClass::kLarge || young_.is_young(block.number)) continue;
    for (Address page = begin - begin % kPageBytes; page < block.range.end(); page += kPageBytes) {
      Filling& filling = fillings[page];
      filling.bytes += static_cast<int64_t>(std::min(block.range.end(), page + kPageBytes) - std::max(begin, page));
      filling.newest_number = std::max(filling.newest_number, block.number);
    }
  }
  std::vector<Address> pages;
  for (const auto& [page, filling] : fillings) {
    if (filling.bytes == kPageBytes) pages.push_back(page);
  }
  std::stable_sort(pages.begin(), pages.end(),
                   [&](Address a, Address b) { return fillings[a].newest_number > fillings[b].newest_number; });
  return pages;
}

void Allocator::move_out(int64_t free_bytes) {
  const std::lock_guard lock(mutex_);
  if (!captures_.empty()) return;
  finish_waiting_blocks();
  const int64_t spilled_before = statistics_.spilled_bytes.all.current;
  pages_.move_out(free_bytes);
  if (statistics_.spilled_bytes.all.current > spilled_before) listeners_.on_spill();
  // The caller is about to use the room.
  last_reminder_ = listeners_.now();
}

void Allocator::set_memory_fraction(double fraction) {
  const std::lock_guard lock(mutex_);
  memory_fraction_ = fraction;
  pages_.set_device_limit(std::llround(fraction * static_cast<double>(total_bytes_)));
}

double Allocator::memory_fraction() {
  const std::lock_guard lock(mutex_);
  return memory_fraction_;
}

int64_t Allocator::bytes_without_spilling() {
  const std::lock_guard lock(mutex_);
  return pages_.obtainable_bytes(Place::kDevice);
}

Statistics Allocator::statistics() {
  const std::lock_guard lock(mutex_);
  return statistics_;
}

void Allocator::reset_peaks() {
  const std::lock_guard lock(mutex_);
  statistics_.reset_peaks();
}

void Allocator::reset_totals() {
  const std::lock_guard lock(mutex_);
  statistics_.reset_totals();
}

PoolId Allocator::pool_of(Stream stream) const {
  const auto capture =
      std::find_if(captures_.rbegin(), captures_.rend(), [&](const Capture& each) { return each.filter(stream); });
  return capture != captures_.rend() ? capture->pool : PoolId{};
}

std::optional<Range> Allocator::place(Heap& heap, int64_t bytes, SizeClass size_class, Fallback fallback) {
  std::optional<Range> range = heap.take(bytes);
  if (!range) {
    const int64_t usual_bytes = size_class == SizeClass::kSmall ? kSmallRegionBytes : total_bytes_;
    const int64_t region_bytes = rounded_up(std::max(bytes, usual_bytes), kPageBytes);
    const std::optional<Address> region = driver_.reserve(region_bytes);
    if (!region) return std::nullopt;
    heap.add_region({*region, region_bytes});
    range = heap.take(bytes);
  }
  try {
    if (pages_.back(*range, size_class, fallback, captures_.empty())) return range;
  } catch (const DeviceError&) {
    heap.give_back(*range);
    throw;
  }
  heap.give_back(*range);
  return std::nullopt;
}

void Allocator::record_events(Block& block) {
  for (; !block.other_streams.empty(); block.other_streams.pop_back()) {
    block.events.push_back(driver_.record_event(block.other_streams.back()));
  }
}

void Allocator::collect_waiting_blocks() {
  if (!captures_.empty()) return;
  // One event that is not reached ends the search, which keeps a long queue from slowing every allocation.
  while (!waiting_blocks_.empty()) {
    Block& block = waiting_blocks_.front();
    record_events(block);
    for (; !block.events.empty(); block.events.pop_back()) {
      if (!driver_.is_reached(block.events.back())) return;
      driver_.destroy_event(block.events.back());
    }
    recycle(block);
    waiting_blocks_.pop_front();
  }
}

void Allocator::finish_waiting_blocks() {
  if (waiting_blocks_.empty() || !captures_.empty()) return;
  for (Block& block : waiting_blocks_) record_events(block);
  driver_.synchronize();
  ++statistics_.synchronizations;
  collect_waiting_blocks();
}

void Allocator::recycle(const Block& block) {
  // The time only decides what moves, and reading it can be a system call.
  const bool may_move =
      statistics_.spilled_bytes.all.current > 0 || young_.wanted_bytes() > 0 || block.was_born_spilled;
  const Time now = may_move ? listeners_.now() : Time{};
  if (block.key.size_class == SizeClass::kLarge && young_.remove(block.number, block.was_born_spilled, now)) {
    listeners_.on_move_due();
  }
  pages_.remove_user(block.range, now);
  block.heap->give_back(block.range);
  statistics_.active_blocks.add(block.key.size_class, -1);
  statistics_.active_bytes.add(block.key.size_class, -block.range.bytes);
  statistics_.requested_bytes.add(block.key.size_class, -block.requested_bytes);
}

void Allocator::remind_of_spilled_blocks() {
  if (statistics_.spilled_bytes.all.current == 0) return;
  const Time now = listeners_.now();
  if (now - last_reminder_ < kCalmTime) return;
  last_reminder_ = now;
  listeners_.on_move_due();
}

void Allocator::refuse(int64_t bytes) {
  ++statistics_.refusals;
  const auto mib = [](auto count) { return static_cast<double>(count) / (1 << 20); };
  // Hosts recognise the error by its first words.
  throw OutOfMemoryError(fmt::format(
      R"(CUDA out of memory. Tried to allocate {:.0f} MiB, but "cuda:{}" has room for {:.0f} MiB and the host for )"
      "{:.0f} MiB. Tensors hold {:.0f} MiB, and {:.0f} MiB have spilled; the limit is {:.0f} MiB. Use a smaller size "
      "or batch, or free some host memory and raise host_limit.",
      mib(static_cast<uint64_t>(bytes)), device_index_, mib(pages_.obtainable_bytes(Place::kDevice)),
      mib(pages_.obtainable_bytes(Place::kHost)), mib(statistics_.block_bytes.all.current),
      mib(statistics_.spilled_bytes.all.current), mib(host_.limit_bytes())));
}

}  // namespace headrace::spill

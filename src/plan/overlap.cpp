#include "plan/overlap.h"

#include <algorithm>
#include <numeric>

#include "plan/packing.h"
#include "plan/step_times.h"

namespace headrace {
namespace {

// Copies are given this many times their estimated time, since the kernels beside them may be quicker than estimated.
constexpr double kCopyTimeMargin = 1.5;

class Overlapper {
 public:
  Overlapper(Plan& plan, std::span<const double> times, int64_t arena_bytes)
      : plan_(plan), times_(times), arena_bytes_(arena_bytes), packed_(slots_of(plan)) {
    for (const Slot& slot : packed_.slots) {
      if (slot.bytes > 0) insert_by_offset(by_offset_, slot);
    }
  }

  // Backwards, since a store cannot be awaited after one that started later.
  void delay_waits() {
    std::vector<int64_t> needed_at(plan_.buffers.size(), std::ssize(plan_.steps));
    for (const Transfer& fetch : plan_.fetches) {
      needed_at[fetch.source] = std::min(needed_at[fetch.source], fetch.wait_step);
    }
    std::vector<double> ends;
    for (const Transfer& store : plan_.stores) {
      ends.push_back(std::max(times_[store.start_step], ends.empty() ? 0 : ends.back()) + seconds_of(store));
    }
    int64_t latest = std::ssize(plan_.steps);
    for (size_t i = plan_.stores.size(); i-- > 0;) {
      Transfer& store = plan_.stores[i];
      latest = std::min({latest, needed_at[store.target], first_step_after(ends[i])});
      store.wait_step = latest = stretch(store.source, &Slot::last_step, latest - 1) + 1;
    }
  }

  void advance_starts() {
    std::vector<int64_t> stored_at(plan_.buffers.size());
    for (const Transfer& store : plan_.stores) stored_at[store.target] = store.wait_step;
    std::vector<double> starts(plan_.fetches.size() + 1, times_.back());
    for (size_t i = plan_.fetches.size(); i-- > 0;) {
      starts[i] = std::min(starts[i + 1], times_[plan_.fetches[i].wait_step]) - seconds_of(plan_.fetches[i]);
    }
    int64_t earliest = 0;
    for (size_t i = 0; i < plan_.fetches.size(); ++i) {
      Transfer& fetch = plan_.fetches[i];
      earliest = std::max({earliest, stored_at[fetch.source], first_step_after(starts[i]) - 1});
      fetch.start_step = earliest = stretch(fetch.target, &Slot::first_step, earliest);
    }
  }

  void write_offsets() {
    plan_.arena_bytes = 0;
    for (size_t i = 0; i < plan_.buffers.size(); ++i) {
      const Slot& slot = packed_.slots[packed_.slot_of[i]];
      plan_.buffers[i].offset_bytes = slot.offset_bytes;
      plan_.arena_bytes = std::max(plan_.arena_bytes, slot.offset_bytes + slot.bytes);
    }
  }

 private:
  double seconds_of(const Transfer& transfer) const {
    return kCopyTimeMargin * estimate_link_seconds(plan_.buffers[transfer.target].bytes);
  }

  int64_t first_step_after(double time) const { return std::ranges::upper_bound(times_, time) - times_.begin(); }

  // Moves one end of a buffer's life as near to `wanted_step` as any place in the arena allows, and returns it.
  int64_t stretch(BufferId buffer, int64_t Slot::*end, int64_t wanted_step) {
    Slot& slot = packed_.slots[packed_.slot_of[buffer]];
    if (slot.bytes == 0) return slot.*end;
    by_offset_.erase(std::ranges::find_if(by_offset_, [&](const Slot& other) {
      return other.offset_bytes == slot.offset_bytes && other.first_step == slot.first_step;
    }));
    Slot trial = slot;
    while (slot.*end != wanted_step) {
      trial.*end = std::midpoint(wanted_step, slot.*end);
      trial.offset_bytes = lowest_free_offset(by_offset_, trial);
      if (trial.offset_bytes + trial.bytes <= arena_bytes_) {
        slot = trial;
      } else {
        wanted_step = trial.*end + (slot.*end < trial.*end ? -1 : 1);
      }
    }
    insert_by_offset(by_offset_, slot);
    return slot.*end;
  }

  Plan& plan_;
  std::span<const double> times_;
  int64_t arena_bytes_;
  Slots packed_;
  std::vector<Slot> by_offset_;
};

}  // namespace

void overlap_transfers(Plan& plan, std::span<const double> start_times, int64_t arena_bytes) {
  Overlapper overlapper(plan, start_times, arena_bytes);
  overlapper.delay_waits();
  overlapper.advance_starts();
  overlapper.write_offsets();
}

}  // namespace headrace

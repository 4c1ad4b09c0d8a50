#include "plan/packing.h"

#include <algorithm>

namespace headrace {
namespace {

constexpr int kRounds = 48;
constexpr double kPromotion = 1.5;
// Smaller slots find gaps in any packing, and are most of the work.
constexpr int64_t kWantedBytesPerSmallSlot = 512;

struct Entry {
  Slot* slot;
  double priority;
};

int64_t place_in_order(std::vector<Entry>& entries, std::vector<Slot>& by_offset) {
  std::stable_sort(entries.begin(), entries.end(),
                   [](const Entry& a, const Entry& b) { return a.priority > b.priority; });
  int64_t total_bytes = 0;
  for (const Entry& entry : entries) {
    entry.slot->offset_bytes = lowest_free_offset(by_offset, *entry.slot);
    insert_by_offset(by_offset, *entry.slot);
    total_bytes = std::max(total_bytes, entry.slot->offset_bytes + entry.slot->bytes);
  }
  return total_bytes;
}

}  // namespace

int64_t lowest_free_offset(const std::vector<Slot>& by_offset, const Slot& slot) {
  int64_t offset_bytes = 0;
  for (const Slot& other : by_offset) {
    if (other.last_step < slot.first_step || slot.last_step < other.first_step) continue;
    if (offset_bytes + slot.bytes <= other.offset_bytes) break;
    offset_bytes = std::max(offset_bytes, other.offset_bytes + other.bytes);
  }
  return offset_bytes;
}

void insert_by_offset(std::vector<Slot>& by_offset, const Slot& slot) {
  by_offset.insert(std::ranges::upper_bound(by_offset, slot.offset_bytes, {}, &Slot::offset_bytes), slot);
}

// Slots that end up too high choose earlier in the next round.
int64_t pack_tighter(std::vector<Slot>& slots, int64_t total_bytes, int64_t wanted_bytes) {
  std::vector<Slot> trial = slots;
  std::vector<Entry> large, small;
  for (Slot& slot : trial) {
    if (slot.bytes == 0) continue;
    (slot.bytes * kWantedBytesPerSmallSlot < wanted_bytes ? small : large)
        .push_back({&slot, static_cast<double>(slot.bytes)});
  }
  for (int round = 0; round < kRounds && total_bytes > wanted_bytes; ++round) {
    for (Entry& entry : large) {
      if (entry.slot->offset_bytes + entry.slot->bytes > wanted_bytes) entry.priority *= kPromotion;
    }
    std::vector<Slot> by_offset;
    int64_t bytes = place_in_order(large, by_offset);
    if (bytes >= total_bytes) continue;
    bytes = std::max(bytes, place_in_order(small, by_offset));
    if (bytes >= total_bytes) continue;
    total_bytes = bytes;
    slots = trial;
  }
  return total_bytes;
}

}  // namespace headrace

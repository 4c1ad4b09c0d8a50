// Ranges of memory with lifetimes, and the search for a tighter packing of them than the first.
#pragma once

#include <limits>

#include "plan/plan.h"

namespace headrace {

// A range of the arena, held from one step to another by one buffer or by several that overwrite each other.
struct Slot {
  int64_t bytes = 0;
  int64_t first_step = std::numeric_limits<int64_t>::max();
  int64_t last_step = -1;
  int64_t offset_bytes = 0;
  bool is_stored = false;  // A store reads it after its last step, so that step must not overwrite it.
  bool is_fetched = false;
};

struct Slots {
  std::vector<Slot> slots;
  std::vector<BufferId> slot_of;  // For each buffer.
};

// Of the arena of a plan that has its offsets.
Slots slots_of(const Plan& plan);
// Sets the offsets of the buffers on the host, and host_bytes.
void assign_host_offsets(Plan& plan);

// `by_offset` holds the slots that have been placed.
int64_t lowest_free_offset(const std::vector<Slot>& by_offset, const Slot& slot);
void insert_by_offset(std::vector<Slot>& by_offset, const Slot& slot);

// Takes slots that are packed in `total_bytes`, and looks for a packing within `wanted_bytes`, at many times the cost
// of the first. Returns the size of the best that it has found.
int64_t pack_tighter(std::vector<Slot>& slots, int64_t total_bytes, int64_t wanted_bytes);

}  // namespace headrace

// Chooses when each of a plan's buffers is away from the device, so that what is left never exceeds a capacity.
#pragma once

#include "plan/streaming.h"

namespace headrace {

// What comes and goes as a whole: a buffer of the arena, or a block of weights.
struct Item {
  BufferId buffer = kNoBuffer;
  const WeightBlock* block = nullptr;
  int64_t bytes = 0;
  std::vector<int64_t> steps;  // Those that touch it, in rising order.
  int64_t touched_bytes = 0;   // By all of them together.
  // Kernels could use it on the host at about the link's rate: they take it a strip at a time, or pass over it once.
  bool suits_host = false;
  bool can_leave = true;
};

struct Items {
  std::vector<Item> items;  // In the order of their first steps.
  // For each step, what its result shares with the operand that it overwrites.
  std::vector<int64_t> shared_bytes;

  // Takes a plan with offsets. Blocks of which only some rows are looked up are read where they lie, and are left out.
  Items(const Plan& plan, std::span<const WeightBlock> blocks);
};

// An item is on the host between two steps that touch it.
struct Absence {
  size_t item = 0;
  int64_t after_step = 0, before_step = 0;
};

struct Absences {
  std::vector<Absence> absences;
  std::vector<bool> stays_on_host;  // For each item.
  int64_t peak_bytes = 0;           // On the device, if copies took no time.
};

// Where a step is over the capacity, the item that is needed last leaves first. A step whose own items are too large
// stays over it.
Absences choose_absences(const Items& items, int64_t capacity_bytes);

}  // namespace headrace

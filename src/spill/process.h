// The process's allocators, one for each GPU in use. They are never destroyed, because tensors are freed during exit.
#pragma once

#include <functional>
#include <vector>

#include "spill/allocator.h"
#include "spill/allocator_watch.h"

namespace headrace::spill {

HostBudget& host_budget();

// Opens the driver on first use, and not before: a program may yet fork, or set CUDA_VISIBLE_DEVICES.
Allocator& allocator_of(int device_index);
// Null if that GPU has not been used.
Allocator* find_allocator(int device_index);
std::vector<Allocator*> allocators_in_use();

// Called, from any thread, when a safe moment should be found for rebalance. Set it before the first allocation.
void set_move_due_listener(std::function<void()> listener);
void set_card_full_listener(Relief relief);

}  // namespace headrace::spill

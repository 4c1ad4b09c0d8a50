#include "spill/process.h"

#include <fmt/core.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "os/available_memory.h"
#include "os/library.h"
#include "spill/cuda_driver.h"
#include "spill/hip_driver.h"

namespace headrace::spill {
namespace {

constexpr int kMostDevices = 128;  // PyTorch's device index is a signed byte.

struct Process {
  HostBudget host{[] { return os::available_memory_bytes("/", os::Swap::kExcluded); }};
  Listeners listeners;
  Relief relief = [](int, int64_t) noexcept { return false; };
  std::array<std::atomic<Allocator*>, kMostDevices> allocators{};
  std::mutex opening;
  std::atomic_flag has_spilled;
};

Process& process() {
  static auto* const instance = new Process;
  return *instance;
}

// Not a Python warning: this thread may not hold the interpreter's lock, and must not wait for it.
void announce_spill(int device_index) {
  if (process().has_spilled.test_and_set()) return;
  std::fputs(fmt::format("headrace: \"cuda:{}\" is full, so tensors now spill to host memory (up to {} MiB). Results "
                         "are the same, but work on those tensors is slower.\n",
                         device_index, host_budget().limit_bytes() >> 20)
                 .c_str(),
             stderr);
}

std::unique_ptr<Driver> open_driver(int device_index) {
  const os::Library rocm_torch = os::Library::if_loaded("libtorch_hip.so");
  return rocm_torch ? open_hip_driver(rocm_torch, device_index) : open_cuda_driver(device_index);
}

}  // namespace

HostBudget& host_budget() { return process().host; }

Allocator& allocator_of(int device_index) {
  std::atomic<Allocator*>& allocator = process().allocators.at(device_index);
  if (allocator != nullptr) return *allocator;
  const std::lock_guard lock(process().opening);
  if (allocator == nullptr) {
    Listeners listeners = process().listeners;
    listeners.on_spill = [device_index] { announce_spill(device_index); };
    listeners.on_card_full = [device_index](int64_t bytes) { process().relief(device_index, bytes); };
    allocator = new Allocator(device_index, *open_driver(device_index).release(), host_budget(), listeners);
  }
  return *allocator;
}

Allocator* find_allocator(int device_index) { return process().allocators.at(device_index); }

std::vector<Allocator*> allocators_in_use() {
  std::vector<Allocator*> found;
  for (Allocator* allocator : process().allocators) {
    if (allocator != nullptr) found.push_back(allocator);
  }
  return found;
}

void set_card_full_listener(Relief relief) { process().relief = relief; }

void set_move_due_listener(std::function<void()> listener) { process().listeners.on_move_due = std::move(listener); }

}  // namespace headrace::spill

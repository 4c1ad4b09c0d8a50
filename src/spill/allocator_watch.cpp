// Relies on the Itanium C++ ABI, and on `allocate` being the first virtual function after c10::Allocator's destructor.
#include "spill/allocator_watch.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include "os/library.h"

namespace headrace::spill {
namespace {

constexpr int kTableHeaderWords = 2;
constexpr int kAllocateSlot = 2;
// The tables' symbols are hidden, and with them their sizes. The largest has under 60 entries.
constexpr int kTableWords = 128;
// Asking how much the host has takes about as long as touching one MiB of new memory.
constexpr size_t kLeastCheckedBytes = size_t{32} << 20;

// Stands for c10::DataPtr, which a function builds in its caller's memory since it cannot be copied.
struct DataPtr {
  DataPtr(const DataPtr&) = delete;
  DataPtr& operator=(const DataPtr&) = delete;
  ~DataPtr() {}  // NOLINT(modernize-use-equals-default): it must not be trivial.
  std::array<void*, 4> words;
};
using Allocate = DataPtr (*)(void* allocator, size_t bytes);

struct Watch {
  std::array<void*, kTableHeaderWords + kTableWords> table;
  Allocate original = nullptr;
  Relief relief = nullptr;

  void install(void* allocator, Allocate replacement, Relief new_relief) {
    if (original != nullptr) return;
    void**& table_in_use = *static_cast<void***>(allocator);
    std::copy_n(table_in_use - kTableHeaderWords, table.size(), table.begin());
    original = reinterpret_cast<Allocate>(table_in_use[kAllocateSlot]);
    relief = new_relief;
    table[kTableHeaderWords + kAllocateSlot] = reinterpret_cast<void*>(replacement);
    __atomic_store_n(&table_in_use, table.data() + kTableHeaderWords, __ATOMIC_RELEASE);
  }
};

Watch cuda_watch, cpu_watch;
int8_t (*current_cuda_device)() = nullptr;

void* find_symbol(const char* library_name, const char* name) {
  return os::Library::if_loaded(library_name).find(name);
}

DataPtr allocate_on_cuda(void* allocator, size_t bytes) {
  try {
    return cuda_watch.original(allocator, bytes);
  } catch (const std::exception&) {
    if (!cuda_watch.relief(current_cuda_device(), static_cast<int64_t>(bytes))) throw;
  }
  return cuda_watch.original(allocator, bytes);
}

DataPtr allocate_on_cpu(void* allocator, size_t bytes) {
  if (bytes >= kLeastCheckedBytes) cpu_watch.relief(0, static_cast<int64_t>(bytes));
  try {
    return cpu_watch.original(allocator, bytes);
  } catch (const std::exception&) {
    // A limit on the process has refused it, whatever the machine has free.
    if (!cpu_watch.relief(0, kAllThereIs)) throw;
  }
  return cpu_watch.original(allocator, bytes);
}

}  // namespace

bool watch_cuda_allocator(Relief relief) {
  void* const current = find_symbol("libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  void* const current_device = find_symbol("libc10_cuda.so", "_ZN3c104cuda14current_deviceEv");
  if (current == nullptr || current_device == nullptr) return false;
  current_cuda_device = reinterpret_cast<int8_t (*)()>(current_device);
  cuda_watch.install(*static_cast<void**>(current), allocate_on_cuda, relief);
  return true;
}

bool watch_cpu_allocator(Relief relief) {
  const auto current = reinterpret_cast<void* (*)()>(find_symbol("libc10.so", "_ZN3c1015GetCPUAllocatorEv"));
  if (current == nullptr) return false;
  cpu_watch.install(current(), allocate_on_cpu, relief);
  return true;
}

}  // namespace headrace::spill

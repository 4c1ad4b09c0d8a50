// Relies on the Itanium C++ ABI: an object starts with a pointer two words into its class's virtual table.
#include "spill/torch_symbols.h"

#include <cxxabi.h>

#include <algorithm>
#include <typeinfo>
#include <vector>

#include "core/error.h"
#include "os/library.h"

namespace headrace::spill {
namespace {

constexpr int kTableHeaderWords = 2;
// c10::Error takes under 200 bytes.
constexpr size_t kErrorBytes = 1024;

struct SourceLocation {  // c10::SourceLocation
  const char *function, *file;
  uint32_t line;
};

void* find_symbol(const char* name) {
  static const os::Library cuda = os::Library::if_loaded("libtorch_cuda.so");
  static const os::Library library = cuda ? cuda : os::Library::if_loaded("libtorch_hip.so");
  return library.find(name);
}

}  // namespace

void throw_torch_out_of_memory(const std::string& message) {
  const auto construct_base = reinterpret_cast<void (*)(void*, SourceLocation, std::string)>(
      find_symbol("_ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"));
  auto* const type = static_cast<std::type_info*>(find_symbol("_ZTIN3c1016OutOfMemoryErrorE"));
  auto* const table = static_cast<void**>(find_symbol("_ZTVN3c1016OutOfMemoryErrorE"));
  if (construct_base == nullptr || type == nullptr || table == nullptr) throw OutOfMemoryError(message);

  // The class adds no member to c10::Error, and its first virtual function is its destructor.
  void* const error = abi::__cxa_allocate_exception(kErrorBytes);
  construct_base(error, {"allocate", "headrace.spill", 0}, message);
  *static_cast<void***>(error) = table + kTableHeaderWords;
  abi::__cxa_throw(error, type, reinterpret_cast<void (*)(void*)>(table[kTableHeaderWords]));
}

bool override_cache_info(CacheInfo replacement) {
  void* const original = find_symbol("_ZN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator9cacheInfoEaPm");
  auto* const table =
      static_cast<void**>(find_symbol("_ZTVN5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocatorE"));
  void* const current_allocator = find_symbol("_ZN3c104cuda20CUDACachingAllocator9allocatorE");
  if (original == nullptr || table == nullptr || current_allocator == nullptr) return false;

  void**& table_in_use = **static_cast<void****>(current_allocator);
  if (table_in_use != table + kTableHeaderWords) return false;

  // Only our own allocator object gets the changed table, which like it is never destroyed.
  static auto* const copy = new std::vector<void*>;
  copy->assign(table, table + os::symbol_bytes(table) / sizeof(void*));
  if (std::ranges::count(*copy, original) != 1) return false;
  *std::ranges::find(*copy, original) = reinterpret_cast<void*>(replacement);
  table_in_use = copy->data() + kTableHeaderWords;
  return true;
}

}  // namespace headrace::spill

// Shared libraries that are looked for at run time, so that their absence harms nothing else.
#pragma once

#include <cstddef>
#include <string>

namespace headrace::os {

// Never closed: drivers leave threads and exit handlers behind. One that was not found has no symbols.
class Library {
 public:
  Library() = default;
  static Library load(const char* file_name);
  // Only if the process has loaded it already.
  static Library if_loaded(const char* file_name);
  // The program, and the libraries whose symbols it shares with all.
  static Library of_process();

  explicit operator bool() const { return handle_ != nullptr; }
  // Also searches the libraries that this one depends on. Null if there is none.
  void* find(const char* symbol) const;

 private:
  explicit Library(void* handle) : handle_(handle) {}

  void* handle_ = nullptr;
};

// The symbol that a call from this code would reach, or null.
void* find_linked_symbol(const char* symbol);

// False also if either address is in no library.
bool in_same_library(const void* first, const void* second);

// Why this thread's last Library::load failed.
std::string load_failure();

// The size of the exported object at this address, or 0 if there is none.
size_t symbol_bytes(const void* address);

}  // namespace headrace::os

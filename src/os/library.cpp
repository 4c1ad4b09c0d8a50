#include "os/library.h"

#include <dlfcn.h>
#include <link.h>

namespace headrace::os {

Library Library::load(const char* file_name) { return Library(dlopen(file_name, RTLD_NOW | RTLD_LOCAL)); }

Library Library::if_loaded(const char* file_name) { return Library(dlopen(file_name, RTLD_NOW | RTLD_NOLOAD)); }

Library Library::of_process() { return load(nullptr); }

void* Library::find(const char* symbol) const { return handle_ != nullptr ? dlsym(handle_, symbol) : nullptr; }

void* find_linked_symbol(const char* symbol) { return dlsym(RTLD_DEFAULT, symbol); }

bool in_same_library(const void* first, const void* second) {
  Dl_info of_first, of_second;
  return dladdr(first, &of_first) != 0 && dladdr(second, &of_second) != 0 && of_first.dli_fbase == of_second.dli_fbase;
}

std::string load_failure() {
  const char* const cause = dlerror();
  return cause != nullptr ? cause : "no cause is known";
}

size_t symbol_bytes(const void* address) {
  Dl_info library;
  void* symbol = nullptr;
  if (dladdr1(address, &library, &symbol, RTLD_DL_SYMENT) == 0 || symbol == nullptr) return 0;
  return static_cast<const ElfW(Sym)*>(symbol)->st_size;
}

}  // namespace headrace::os

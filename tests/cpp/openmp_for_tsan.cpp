// ThreadSanitizer cannot see how libgomp orders its threads, so this tells it: a parallel region starts after what its
// caller did, and ends before what the caller does next. Races inside a region still show.
#ifdef __SANITIZE_THREAD__

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

namespace {

struct Region {
  void (*work)(void*);
  void* data;
  char start, end;
};

void run_share(void* address) {
  auto* const region = static_cast<Region*>(address);
  __tsan_acquire(&region->start);
  region->work(region->data);
  __tsan_release(&region->end);
}

}  // namespace

extern "C" void GOMP_parallel(void (*work)(void*), void* data, unsigned threads, unsigned flags) {
  static const auto original = reinterpret_cast<decltype(&GOMP_parallel)>(dlsym(RTLD_NEXT, "GOMP_parallel"));
  Region region{work, data};
  __tsan_release(&region.start);
  original(run_share, &region, threads, flags);
  __tsan_acquire(&region.end);
}

#endif

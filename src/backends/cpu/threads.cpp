#include "backends/cpu/threads.h"

#include <omp.h>

#include <atomic>
#include <exception>
#include <mutex>

#include "os/library.h"
#include "os/process.h"
#include "runtime/backend.h"

namespace headrace::cpu {
namespace {

// About 10 microseconds of memory-bound work, which is what waking a thread costs.
constexpr int64_t kTaskElements = 16384;

std::atomic<bool> pool_is_lost = false;

// A forked child would wait for ever for the pool's threads, which it does not have. So the pool ends before a fork,
// and each process starts a new one. The libgomp that an older PyTorch brings cannot end its pool, and the function
// that is then found belongs to the system's idle one. There the child works on one thread.
void prepare_for_forks() {
  static void* const pause = os::find_linked_symbol("omp_pause_resource_all");
  if (os::in_same_library(pause, os::find_linked_symbol("omp_get_max_threads"))) {
    os::call_before_forks([] { reinterpret_cast<int (*)(omp_pause_resource_t)>(pause)(omp_pause_soft); });
  } else {
    os::call_in_forked_children([] { pool_is_lost = true; });
  }
}

void run_tasks(int64_t tasks, int64_t most_threads, const std::function<void(int64_t task, int64_t worker)>& work) {
  if (std::min<int64_t>({tasks, most_threads, thread_count()}) == 1) {
    for (int64_t task = 0; task < tasks; ++task) work(task, 0);
    return;
  }
  static std::once_flag once;
  std::call_once(once, prepare_for_forks);
  std::atomic<int64_t> next_task = 0;
  // Relaxed: tasks must not depend on each other, and an order between them would hide it from ThreadSanitizer.
  const auto take_task = [&] { return next_task.fetch_add(1, std::memory_order_relaxed); };
  std::exception_ptr failure;
  // The team is always the whole pool: libgomp ends the threads that a smaller team leaves out.
#pragma omp parallel
  {
    const int64_t worker = omp_get_thread_num();
    try {
      if (worker < most_threads) {
        for (int64_t task = take_task(); task < tasks; task = take_task()) work(task, worker);
      }
    } catch (...) {
#pragma omp critical(headrace_failure)
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

int thread_count() { return pool_is_lost ? 1 : omp_get_max_threads(); }

Split split_rows(int64_t rows, int64_t width) { return {rows, ceil_div(kTaskElements, width)}; }

void parallel_for(const Split& split, const std::function<void(Range)>& work) {
  run_tasks(split.count(), thread_count(), [&](int64_t task, int64_t /*worker*/) { work(split[task]); });
}

Workers::Workers(int64_t most_tasks, int64_t floats_each)
    : count_(std::min<int64_t>(most_tasks, thread_count())),
      bytes_each_(round_up(floats_each * size_bytes(DType::kFloat32), kBufferAlignmentBytes)) {}

void Workers::run(int64_t tasks, void* scratch, const std::function<void(int64_t, float*)>& work) const {
  run_tasks(tasks, count_, [&](int64_t task, int64_t worker) {
    work(task, reinterpret_cast<float*>(static_cast<std::byte*>(scratch) + worker * bytes_each_));
  });
}

}  // namespace headrace::cpu

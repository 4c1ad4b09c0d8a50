// Work shared among OpenMP's threads, which are also PyTorch's: torch.set_num_threads applies to both.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/shape.h"

namespace headrace::cpu {

struct Range {
  int64_t begin = 0, size = 0;

  int64_t end() const { return begin + size; }
};

// [0, total) cut into pieces of `step`; the last may be shorter.
struct Split {
  int64_t total = 1, step = 1;

  // As few pieces of at most `limit` as will do, of nearly one size that is a multiple of `multiple`, as `limit` is.
  static Split evenly(int64_t total, int64_t limit, int64_t multiple = 1) {
    return {total, round_up(ceil_div(total, ceil_div(total, limit)), multiple)};
  }
  int64_t count() const { return ceil_div(total, step); }
  Range operator[](int64_t index) const { return {index * step, std::min(step, total - index * step)}; }
  // The next piece, or an empty one after the last.
  Range after(int64_t index) const { return index + 1 < count() ? (*this)[index + 1] : Range{}; }
};

// How many threads the caller allows at present.
int thread_count();

// Rows of `width` elements, in pieces big enough to be worth handing to another thread.
Split split_rows(int64_t rows, int64_t width);

// Calls `work` on each piece, in any order. If it throws, one of the exceptions reaches the caller.
void parallel_for(const Split& split, const std::function<void(Range)>& work);

// Threads that each own a part of a kernel's scratch. Their number is fixed with the scratch, when the kernel is
// prepared; a launch uses fewer if the caller has lowered the thread count since.
class Workers {
 public:
  Workers(int64_t most_tasks, int64_t floats_each);

  int64_t scratch_bytes() const { return count_ * bytes_each_; }
  // As parallel_for, on tasks 0 to `tasks` - 1.
  void run(int64_t tasks, void* scratch, const std::function<void(int64_t task, float* own)>& work) const;

 private:
  int64_t count_;
  int64_t bytes_each_;
};

}  // namespace headrace::cpu

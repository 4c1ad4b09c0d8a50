// Walking tensors with any strides and of any dtype.
#pragma once

#include <array>

#include "backends/cpu/matrix.h"
#include "core/layout.h"

namespace headrace::cpu {

// Calls visit(offset, run) for each stretch of the last axis among `elements`, which are counted in row-major order.
// `offset` is where the stretch starts in memory, and `run` its place counted from elements.begin.
template <typename Visit>
void for_each_run(const Layout& layout, Range elements, Visit visit) {
  std::array<int64_t, kMaxRank> index{};
  const size_t last = layout.rank() - 1;
  int64_t offset = 0;
  int64_t rest = elements.begin;
  for (size_t axis = last + 1; axis-- > 0;) {
    index[axis] = axis == 0 ? rest : rest % layout.shape[axis];
    rest = axis == 0 ? 0 : rest / layout.shape[axis];
    offset += index[axis] * layout.strides[axis];
  }
  for (int64_t done = 0; done < elements.size;) {
    const int64_t length = std::min(elements.size - done, layout.shape[last] - index[last]);
    visit(offset, Range{done, length});
    done += length;
    for (size_t axis = last; axis > 0; --axis) {
      offset += layout.strides[axis - 1] - index[axis] * layout.strides[axis];
      index[axis] = 0;
      if (++index[axis - 1] < layout.shape[axis - 1]) break;
    }
  }
}

// Copies `elements` of a tensor, bit for bit, to or from a contiguous buffer.
void gather_elements(const Layout& layout, const void* tensor, Range elements, void* buffer);
void scatter_elements(const Layout& layout, void* tensor, Range elements, const void* buffer);

// Copies `count` elements of one dtype, bit for bit.
void copy_strided(Source from, int64_t from_stride, void* to, int64_t to_stride, int64_t count);

// Converts `count` contiguous elements between any dtypes, as a C++ cast would.
void cast_elements(Source from, Target to, int64_t count);

}  // namespace headrace::cpu

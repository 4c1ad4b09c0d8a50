// Descriptions of tensors for Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "core/dtype.h"

namespace headrace::cuda {

struct TensorMapAxis {
  int64_t size = 1;    // Under 2^32.
  int64_t stride = 1;  // In elements: 1 on the innermost axis, elsewhere a multiple of 16 bytes unless the size is 1.
  int box = 1;         // The extent that one copy covers, at most 256.
  int step = 1;        // A copy takes every step-th element of its box, at most 8.
};

// `axes` (2 to 5) start with the innermost, and `base` is aligned to 16 bytes. A box lands in shared memory as dense
// rows. With `swizzle_bytes` of 32, 64 or 128 they are swizzled and must be that long; with 0 they are not.
// Only fills in the result, in well under a microsecond, so it can be called on every launch.
CUtensorMap make_tensor_map(DType dtype, const void* base, std::initializer_list<TensorMapAxis> axes,
                            int swizzle_bytes);

}  // namespace headrace::cuda

// Descriptions of tensors for Hopper's copy engine (TMA).
#pragma once

#include <cuda.h>

#include <array>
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

// A copy can round float32 to the nearest TF32 on its way; the tensor cores would truncate it.
enum class Rounding : uint8_t { kNone, kFloat32ToTf32 };

// `axes` (2 to 5) start with the innermost, and `base` is aligned to 16 bytes. A box lands in shared memory as dense
// rows. With `swizzle_bytes` of 32, 64 or 128 they are swizzled and must be that long; with 0 they are not.
// Only fills in the result, in well under a microsecond, so it can be called on every launch.
CUtensorMap make_tensor_map(DType dtype, const void* base, std::initializer_list<TensorMapAxis> axes, int swizzle_bytes,
                            Rounding rounding = Rounding::kNone);

// Where the first and last windows start on one axis, relative to its first and last pixel: from -128 to 127.
struct WindowCorners {
  int first = 0, last = 0;
};

// For copies that take the same tap from each of `windows` successive windows of a convolution (im2col), as swizzled
// rows of 128 bytes. The axes are channels, width, height and images; only the first has a box, and `step` is the
// convolution's stride. `corners` are for width, then height.
CUtensorMap make_window_map(DType dtype, const void* base, const std::array<TensorMapAxis, 4>& axes,
                            const std::array<WindowCorners, 2>& corners, int windows, Rounding rounding);

}  // namespace headrace::cuda

// Moves blocks of a compute dtype to and from padded buffers of float32.
#pragma once

#include "backends/cpu/matrix.h"

namespace headrace::cpu {

// to[row * to_stride + column] = from(row, column). Each row is filled up with zeros to padded(from.columns).
void pack(const Matrix& from, float* to, int64_t to_stride);

// `matrix` itself if it is float32, and otherwise a copy in `buffer`, which has room for its padded rows.
Matrix as_floats(const Matrix& matrix, float* buffer);

// Converts `count` contiguous elements, rounding to nearest even, and touches no others.
void convert(Source from, Target to, int64_t count);

}  // namespace headrace::cpu

// The inner loops of the norms. Results may lie on their inputs.
#pragma once

#include "backends/cpu/matrix.h"
#include "ops/norms.h"

namespace headrace::cpu {

// For each of x's contiguous columns, fills padded buffers with its first element, and with the sums of the others'
// differences from it and of their squares. Such sums do not cancel when the mean is large.
void sum_columns(const Matrix& x, float* origins, float* sums, float* squares);

// Padded buffers with a value for each column.
struct ColumnScaling {
  float *means, *factors, *offsets;
};

// result = activation((x - means) * factors + offsets)
void scale_columns(const Matrix& x, const ColumnScaling& scaling, Activation activation, Target result,
                   int64_t result_stride);

void normalize_row(const LayerNorm& op, Source x, Source weight, Source bias, Target result, int64_t width);

}  // namespace headrace::cpu

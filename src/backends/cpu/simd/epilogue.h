// What follows a product or a convolution, applied while its sums are still in cache.
#pragma once

#include "backends/cpu/matrix.h"
#include "ops/op_base.h"

namespace headrace::cpu {

// result = activation(sums + bias + shift) + residual, or with gates
// result = (sums + bias) * activation(gates + gate_bias) + residual. Null operands are left out.
struct Epilogue {
  int64_t rows = 1, columns = 1;
  const float* sums = nullptr;  // In padded rows, as are the gates.
  const float* gates = nullptr;
  int64_t sums_stride = kPanelColumns;
  Source bias, shift, gate_bias;  // One row each.
  Activation activation = Activation::kNone;
  Source residual;
  int64_t residual_stride = 0;
  Target result;
  int64_t result_stride = 0;
};

void finish(const Epilogue& epilogue);

}  // namespace headrace::cpu

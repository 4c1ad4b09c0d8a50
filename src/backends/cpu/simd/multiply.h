// The float32 product on which linears, convolutions and attention are built.
#pragma once

#include "backends/cpu/matrix.h"
#include "backends/cpu/prefetcher.h"

namespace headrace::cpu {

// Row counts that are multiples of this run fastest.
constexpr int64_t kProductRows = 6;

// sums [a.rows, columns] = a b, or += if `accumulate`.
struct PanelProduct {
  Matrix a;                  // float32, with any strides.
  const float* b = nullptr;  // [a.columns, columns], in padded rows kPanelColumns apart.
  float* sums = nullptr;     // In padded rows kPanelColumns apart.
  int64_t columns = kPanelColumns;
  bool accumulate = false;
};

// Takes steps of `next` as it goes.
void multiply(const PanelProduct& product, Prefetcher& next);

// sums = a vector. a is float32, with contiguous rows in a multiple of kDotRows; the vector is padded with zeros.
constexpr int64_t kDotRows = 4;
void multiply_rows(const Matrix& a, const float* vector, float* sums);

// sums[row, column] += x(row, column) * factors[column], for x's contiguous columns; sums as in a PanelProduct.
void add_scaled_columns(const Matrix& x, const float* factors, float* sums);

}  // namespace headrace::cpu

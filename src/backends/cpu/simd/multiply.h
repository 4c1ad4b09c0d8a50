// The float32 product on which linears, convolutions and attention are built.
#pragma once

#include "backends/cpu/matrix.h"

namespace headrace::cpu {

// Row counts that are multiples of this run fastest.
constexpr int64_t kProductRows = 6;

// Blocks of rows tall enough to pay for packing a panel, yet enough of them that every thread gets a few tasks.
inline Split split_product_rows(int64_t rows, int64_t panels) {
  const int64_t blocks_wanted = ceil_div(int64_t{4} * thread_count(), panels);
  const int64_t limit =
      std::clamp(round_up(ceil_div(rows, blocks_wanted), kProductRows), 8 * kProductRows, 48 * kProductRows);
  return Split::evenly(rows, limit, kProductRows);
}

// sums [a.rows, columns] = a b, or += if `accumulate`.
struct PanelProduct {
  Matrix a;                  // float32, with any strides.
  const float* b = nullptr;  // [a.columns, columns], in padded rows kPanelColumns apart.
  float* sums = nullptr;     // In padded rows kPanelColumns apart.
  int64_t columns = kPanelColumns;
  bool accumulate = false;
};

void multiply(const PanelProduct& product);

}  // namespace headrace::cpu

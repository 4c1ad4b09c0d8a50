// Cuts matrix products into tasks: a block of rows times one panel of columns, with float32 sums.
#pragma once

#include <memory>

#include "backends/cpu/bfloat16_product.h"
#include "backends/cpu/matrix.h"

namespace headrace::cpu {

// Blocks of rows tall enough to pay for packing a panel, yet enough of them that every thread gets a few tasks.
Split split_product_rows(int64_t rows, int64_t panels);

class Tiling {
 public:
  // For products shaped and strided like a b, whose addresses are not read. `panels` counts those of all the products
  // together. Unless `alike` is set, they may differ in b's width and strides.
  Tiling(const Matrix& a, const Matrix& b, int64_t panels, bool alike = true);

  bool uses_onednn() const { return native_ != nullptr; }
  int64_t scratch_bytes() const { return workers_.scratch_bytes(); }
  void run(void* scratch, const std::function<void(Range rows, int64_t panel, float* own)>& work) const;
  // A block of a times a panel of b, left in the first or second of a task's two places for sums.
  const float* product(const Matrix& a, const Matrix& b, float* own, int64_t place = 0) const;

 private:
  int64_t spare_floats(DType dtype) const;

  Split rows_, depth_;
  int64_t panels_;
  std::unique_ptr<Bfloat16Product> native_;
  Workers workers_;
};

}  // namespace headrace::cpu

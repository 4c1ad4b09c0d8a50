// Tiles of a bfloat16 product by oneDNN, on processors that multiply that type natively (AVX512-BF16, AMX).
#pragma once

#include <memory>

#include "backends/cpu/matrix.h"

namespace headrace::cpu {

// Each tile runs on the calling thread, so tasks, scratch and the epilogue are the same as for our own product.
class Bfloat16Product {
 public:
  virtual ~Bfloat16Product() = default;
  virtual int64_t scratch_floats() const = 0;
  // sums = a b, in padded rows kPanelColumns apart.
  virtual void multiply(const Matrix& a, const Matrix& b, float* sums, float* scratch) const = 0;
};

// Whether the build has oneDNN and the processor has the instructions.
bool has_bfloat16_products();

// For blocks of `block_rows` of a, and panels of b; their addresses are not read. Null if the dtype, the machine or the
// strides rule it out, or if the product is too small to pay for the code that oneDNN generates.
std::unique_ptr<Bfloat16Product> make_bfloat16_product(const Matrix& a, const Matrix& b, int64_t block_rows);

}  // namespace headrace::cpu

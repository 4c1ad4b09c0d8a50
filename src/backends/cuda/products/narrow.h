// The kernel of products with very few columns, such as those that lead into a LoRA's rank.
#pragma once

#include <memory>

#include "backends/cuda/products/product_spec.h"

namespace headrace::cuda {

// Null unless the product is of matrices, in 16 bits and aligned vectors, and tiles would be mostly empty.
std::unique_ptr<Kernel> try_narrow_product(const ProductSpec& spec);

}  // namespace headrace::cuda

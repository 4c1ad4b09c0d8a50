// Every product and convolution as one implicit matrix product: rows are the result's pixels, columns its channels, and
// the depth runs over taps and a's channels. Planes repeat it: MatMul's matrices, or a convolution's phases.
#pragma once

#include "backends/vulkan/kernels/packing.h"
#include "backends/vulkan/variant.h"

namespace headrace::vulkan {

// Where a tensor's rows lie, in elements.
struct Rows {
  int64_t start = 0;
  Size2d by_plane{};
  int64_t by_image = 0, by_y = 0, by_x = 0;

  // Of [images, height, width, channels], or of [planes_y, planes_x, rows, columns].
  static Rows of_image(const Layout& x) { return {0, {}, x.strides[0], x.strides[1], x.strides[2]}; }
  static Rows of_matrices(const Layout& x) { return {0, {x.strides[0], x.strides[1]}, 0, 0, x.strides[2]}; }
};

// Pixel (y, x) of plane p reads a from (y, x) * stride - pad + p * plane_pad on.
struct Windows {
  int64_t images = 1;
  Size2d size{1, 1}, taps{1, 1}, stride{1, 1}, dilation{1, 1}, pad{}, plane_pad{};
  // It is part of the result if 0 <= x * phases + p[1] - crop < result_width.
  int64_t phases = 1, crop = 0, result_width = INT32_MAX;
  int64_t groups = 1, group_channels = 0;
};

struct Epilogue {
  DType dtype = DType::kFloat32;
  bool is_aligned = false;  // All these tensors have vectors of four.
  Activation activation = Activation::kNone;
  bool gated = false;
  float gain = 1, scale = 1;  // Of the sums, and of the result.
  Address result = Address::result(), bias, shift, residual, addend;
  Rows result_rows, residual_rows, addend_rows;
  int64_t shift_stride = 0;
};

struct Product {
  Arithmetic arithmetic;
  Operand a;  // Packed: an image if there are windows, and otherwise [planes_y, planes_x, rows, depth].
  Operand b;  // Packed: [planes_y, planes_x, columns, depth].
  std::optional<Windows> windows;
  Epilogue epilogue;
  int64_t company = 1;  // Products of about this size that run at once.
};

// These return the end of the kernel's name. A product that is repeated can keep its scratch in `sums`.
std::string add_tiled_product(const Product& product, Recipe& recipe, Address* sums = nullptr);
// Of a few rows, in vectors of four, with no windows, planes or gate.
std::string add_thin_product(const Product& product, Recipe& recipe);
// With windows and groups, in elements.
std::string add_plain_product(const Product& product, Recipe& recipe);

// The variants that would do the work of this one at other sizes.
std::vector<Variant> spare_products(const Variant& variant, const Traits& traits);

}  // namespace headrace::vulkan

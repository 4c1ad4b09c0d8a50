// An op's operands seen as a Product, and the way from there to what a kernel receives.
#pragma once

#include <optional>
#include <vector>

#include "backends/cuda/products/product.h"
#include "runtime/backend.h"

namespace headrace::cuda {

struct Source {
  size_t position = 0;  // Among the op's operands.
  Layout layout;
};

// Empty if the operand is left out.
std::optional<Source> source_at(const KernelSpec& spec, size_t position);

struct PartSpec {
  Source weight;  // [columns, taps_h, taps_w, channels], or if batched [images, h, columns, channels]
  std::optional<Source> bias;
};

struct ProductSpec {
  std::string_view op_name;
  Layout x;       // [images, h, w, channels], the op's first operand.
  Layout result;  // [images, h, w, columns], which the parts fill side by side from first_column on.
  int64_t first_column = 0;
  std::vector<PartSpec> parts;
  std::optional<Source> shift, scale, residual;
  Size2d stride{1, 1}, dilation{1, 1}, pad_before{0, 0};
  Activation activation = Activation::kNone;
  bool gated = false, allow_tf32 = false, allow_fp8 = false;
  bool upsample = false;   // The one part becomes four phases with 2x2 taps.
  bool batched = false;    // Each line of pixels has a weight of its own.
  int64_t frame_taps = 1;  // As in Conv2d.
};

PixelStrides pixel_strides(const Layout& images);
// Everything but the tiling, the addresses and the weights' strides.
Product describe(const ProductSpec& spec);
// `product` with the address of every operand as it lies, and with `launch.scratch` for partial sums if it has any.
Product bind(Product product, const ProductSpec& spec, const Launch& launch);
// Makes `product` leave bare sums for launch_finish. Returns the bytes that they take.
int64_t use_partials(Product& product);

}  // namespace headrace::cuda

// The one computation behind Linear, GroupedLinear, MatMul and Conv2d, as their kernels receive it.
//
// A row of the product is a pixel of the result, a column is an output channel, and the depth runs over the taps of
// the pixel's window and, within each tap, over the channels of x. A Linear is one line of pixels with one tap.
#pragma once

#include <cstdint>

#include "ops/op_base.h"

namespace headrace::cuda {

// With a tensor map for each, this many parts fit in the 4 KB of parameters that any kernel may have.
constexpr int kMaxParts = 16;
// A thread ends up with this many neighbouring columns of a row, and four threads with a band.
constexpr int kThreadColumns = 8;
constexpr int kBandColumns = 32;

struct WindowAxis {
  int64_t input = 1, output = 1, taps = 1, stride = 1, dilation = 1, pad_before = 0;

  // Where the first tap of an output lies in the input.
  constexpr int64_t start(int64_t index) const { return index * stride - pad_before; }
  constexpr bool holds(int64_t position) const {
    return static_cast<uint64_t>(position) < static_cast<uint64_t>(input);
  }
  constexpr bool is_pointwise() const { return taps == 1 && stride == 1 && pad_before == 0 && input == output; }
};

struct Pixel {
  int64_t image, y, x;
};

// In elements.
struct PixelStrides {
  int64_t image = 0, y = 0, x = 0;

  constexpr int64_t offset(const Pixel& pixel) const { return pixel.image * image + pixel.y * y + pixel.x * x; }
};

// The columns that share a weight: one Linear of a group, or one of the four phases of an upsampling convolution.
struct Part {
  const void* weight = nullptr;  // [columns, depth], or if turned [depth, columns]
  const void* bias = nullptr;
  int64_t weight_stride = 0;
  int64_t columns = 0;
  int64_t result_offset = 0, residual_offset = 0;  // In elements, from Product::result and Product::residual.
  int64_t first_partial_column = 0;
  int first_column_tile = 0;
  int first_unit = 0;                        // Of its columns, in Product::units.
  uint8_t first_tap_y = 0, first_tap_x = 0;  // Moves the window.
};

// How the work is cut into blocks.
struct Tiling {
  int row_tiles = 1;     // Of one slice.
  int column_tiles = 1;  // Of all parts.
  // The depth is `steps` loads, shared among `splits` blocks.
  int steps = 1, splits = 1;

  constexpr int tiles() const { return row_tiles * column_tiles; }
  constexpr int first_step(int split) const {
    return split * (steps / splits) + (split < steps % splits ? split : steps % splits);
  }
};

struct Product {
  DType dtype = DType::kFloat32;
  Activation activation = Activation::kNone;
  bool gated = false;
  bool allow_tf32 = false;
  bool is_fp8 = false;  // x and the weights are float8_e4m3, each row in a unit of its own.
  bool has_scale = false;
  bool has_addend = false;  // A shift or a residual.
  // Bias, shift, residual and result are aligned vectors, and every part has a multiple of kThreadColumns.
  bool has_vectors = false;
  bool turned_weights = false;  // Only in a 16-bit product of two matrices.
  int part_count = 0;
  Tiling tiling;

  int64_t rows = 1, images = 1, channels = 1;
  // The rows are this many equal slices, each with a weight of its own that follows the one before: MatMul's batch.
  int64_t slices = 1;
  WindowAxis height, width;
  // A window also spans this many images of x, from the result's on. They are the outermost of its taps.
  int64_t frame_taps = 1;
  PixelStrides x_strides, result_strides, residual_strides;
  int64_t shift_stride = 0;

  const void* x = nullptr;
  const void* shift = nullptr;
  const void* scale = nullptr;  // One for each column of the result, applied before the residual is added.
  const void* residual = nullptr;
  const void* units = nullptr;  // In bfloat16: of the rows of x, and then of each part's columns.
  void* result = nullptr;
  // If set, [splits, rows, partial_columns] takes the bare sums, and launch_finish does the rest.
  float* partials = nullptr;
  int64_t partial_columns = 0;

  Part parts[kMaxParts];  // NOLINT(modernize-avoid-c-arrays): read in device code.

  // Rules out the tensor cores.
  constexpr bool is_exact() const { return dtype == DType::kFloat32 && !allow_tf32; }
  constexpr DType operand_dtype() const { return is_fp8 ? DType::kFloat8E4M3 : dtype; }
  // Then a tile's sums cannot start from the bias and the residual.
  constexpr bool scales_sums() const { return is_fp8 || has_scale; }
  // Then the first half of a warp's columns are values, and the second half their gates.
  constexpr bool gates_in_tile() const { return gated && partial_columns == 0; }
  constexpr int64_t taps() const { return frame_taps * height.taps * width.taps; }
  constexpr bool is_of_matrices() const {
    return taps() == 1 && height.is_pointwise() && width.is_pointwise() && rows == width.output;
  }
  constexpr int64_t depth() const { return taps() * channels; }
  constexpr int64_t result_columns(const Part& part) const { return gated ? part.columns / 2 : part.columns; }

  // Index is unsigned and holds any row; 32 bits divide much faster than 64.
  template <class Index>
  constexpr Pixel pixel(Index row) const {
    const auto line_length = static_cast<Index>(width.output);
    const auto lines = static_cast<Index>(height.output);
    if (row < line_length) return {0, 0, static_cast<int64_t>(row)};
    const Index line = row / line_length;
    const Index image = line / lines;
    return {static_cast<int64_t>(image), static_cast<int64_t>(line - image * lines),
            static_cast<int64_t>(row - line * line_length)};
  }
};

}  // namespace headrace::cuda

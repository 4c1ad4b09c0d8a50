#include "backends/cuda/products/operand_maps.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

namespace headrace::cuda {
namespace {

WindowCorners corners(const WindowAxis& axis) {
  return {static_cast<int>(axis.start(0)), static_cast<int>(axis.start(axis.output - 1) - (axis.input - 1))};
}

// The distance between successive rows of x, if it has no windows and that distance is always the same.
std::optional<int64_t> matrix_stride(const Product& product) {
  if (product.frame_taps > 1 || !product.height.is_pointwise() || !product.width.is_pointwise()) return std::nullopt;
  const PixelStrides& strides = product.x_strides;
  const auto flat = reshape_strides({product.images, product.height.input, product.width.input},
                                    {strides.image, strides.y, strides.x}, {product.rows});
  return flat ? std::optional(flat->front()) : std::nullopt;
}

}  // namespace

sm90::Operands sm90::map_operands(const Product& product, const TileShape& shape, bool paired) {
  constexpr Rounding kRounding = Rounding::kFloat32ToTf32;
  const DType dtype = product.operand_dtype();
  const auto step_depth = static_cast<int>(kStepBytes / size_bytes(dtype));
  const TensorMapAxis channels{product.channels, 1, step_depth};
  const std::optional<int64_t> row_stride = matrix_stride(product);
  Operands operands{.has_windows = !row_stride, .paired = paired};
  if (row_stride) {
    operands.x =
        make_tensor_map(dtype, product.x, {channels, {product.rows, *row_stride, kTileRows}}, kStepBytes, kRounding);
  } else {
    const auto sliding = [](const WindowAxis& axis, int64_t stride) {
      return TensorMapAxis{.size = axis.input, .stride = stride, .step = static_cast<int>(axis.stride)};
    };
    operands.x = make_window_map(dtype, product.x,
                                 {channels,
                                  sliding(product.width, product.x_strides.x),
                                  sliding(product.height, product.x_strides.y),
                                  {product.images + product.frame_taps - 1, product.x_strides.image}},
                                 {corners(product.width), corners(product.height)}, kTileRows, kRounding);
  }
  const int box_bands = shape.columns / kBandColumns / (product.gates_in_tile() ? 2 : 1);
  for (int index = 0; index < product.part_count; ++index) {
    const Part& part = product.parts[index];
    const int64_t stride = part.weight_stride;
    if (product.turned_weights) {
      const int columns = panel_columns(shape.columns);
      operands.weights[index] =
          make_tensor_map(dtype, part.weight, {{part.columns, 1, columns}, {product.depth(), stride, step_depth}},
                          columns * static_cast<int>(size_bytes(dtype)));
      continue;
    }
    // The three middle axes put each band's rows in the order that TileSums asks for.
    operands.weights[index] =
        make_tensor_map(dtype, part.weight,
                        {{product.depth(), 1, step_depth},
                         {2, stride, 2},
                         {4, 8 * stride, 4},
                         {4, 2 * stride, 4},
                         {ceil_div(part.columns, kBandColumns), kBandColumns * stride, box_bands}},
                        kStepBytes, kRounding);
  }
  return operands;
}

bool fits_sm90(const Product& product) {
  // Coordinates are 32-bit, with room for a last tile. A window map has 8 bits for each corner and each tap's offset.
  constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max() / 2;
  const auto fits_window_map = [](const WindowAxis& axis) {
    return axis.stride <= 8 && axis.pad_before >= 0 && axis.pad_before < 128 && axis.taps * axis.dilation < 128 &&
           std::abs(axis.start(axis.output - 1) - axis.input) < 127 && axis.input <= kMaxExtent;
  };
  const auto parts = std::span(product.parts, product.part_count);
  return !product.is_exact() && product.slices == 1 && product.rows <= kMaxExtent && product.depth() <= kMaxExtent &&
         fits_window_map(product.height) && fits_window_map(product.width) &&
         std::all_of(parts.begin(), parts.end(), [](const Part& part) { return part.columns <= kMaxExtent; });
}

}  // namespace headrace::cuda

// The tensor maps through which the Hopper product kernel loads its operands.
#pragma once

#include "backends/cuda/products/multiply.h"
#include "backends/cuda/tensor_map.h"

namespace headrace::cuda::sm90 {

constexpr int kStepBytes = TileShape{}.step_bytes;

// A step of turned weights is panels that divide the tile's columns, with a row for each depth.
constexpr int panel_columns(int tile_columns) { return tile_columns % 64 == 0 ? 64 : 32; }

struct Operands {
  CUtensorMap x;
  CUtensorMap weights[kMaxParts];  // NOLINT(modernize-avoid-c-arrays): read in device code.
  bool has_windows;                // Otherwise x is a plain matrix.
  bool paired;
};

Operands map_operands(const Product& product, const TileShape& shape, bool paired);

}  // namespace headrace::cuda::sm90

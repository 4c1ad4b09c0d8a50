// Chooses a product's tile, and how many workgroups share its depth, by estimating the time of each choice.
#pragma once

#include <optional>
#include <vector>

#include "backends/vulkan/traits.h"

namespace headrace::vulkan {

struct Tile {
  int64_t rows, columns;
  int64_t part_rows, part_columns;  // Of a subgroup on matrix units, and otherwise of a thread.
  int64_t row_vectors;              // The depth of a step.
  double rate;                      // Multiply-adds in a cycle of a core that holds `at_once` of them.
  int64_t at_once;
  bool has_halo = false;  // It is a rectangle of pixels; see shaders/halo.glsl.
};

struct Tiling {
  Tile tile{};
  int64_t threads = 0, shared_vectors = 0;
  int64_t splits = 1, split_depth = 0;
  int64_t tiles_down = 1;
};

// Of a convolution that a tile with a halo can make.
struct HaloSizes {
  int64_t images, height, width, taps;
};

struct ProductSizes {
  int64_t planes, rows, columns, depth;  // The depth counts vectors.
  bool uses_matrices, may_split;
  std::optional<HaloSizes> halo;
};

// Before they are given sizes.
std::vector<Tiling> fitting_tilings(bool uses_matrices, bool with_halos, const Traits& traits);
Tiling choose_tiling(const ProductSizes& sizes, const Traits& traits);

}  // namespace headrace::vulkan

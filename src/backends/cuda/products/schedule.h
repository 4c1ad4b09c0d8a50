// The rule that cuts a Product into tiles: of a few shapes and splits of the depth, the one with the least estimated
// time.
#pragma once

#include "backends/cuda/products/multiply.h"

namespace headrace::cuda {

struct Schedule {
  TileShape shape = kSm80Tile;
  int splits = 1;
  bool paired = false;
  bool has_partials = false;
  double clocks = 0;  // Estimated.

  bool is_sm90() const { return shape != kSm80Tile; }
};

// `needs_partials`: the tiles cannot apply this product's epilogue.
Schedule choose_schedule(const Product& product, bool on_sm90, bool needs_partials, int sm_count);
// Fills in the tiling and each part's place in it.
void apply_schedule(const Schedule& schedule, Product& product);
// The estimate for writing the partial sums and for launch_finish.
double finish_clocks(const Product& product, int splits);

}  // namespace headrace::cuda

// The rule that cuts a Product into tiles: of a few shapes and splits of the depth, the one estimated to be fastest.
// Estimates are nanoseconds on an H100, fitted to the layers of Stable Diffusion. Only their order matters.
#pragma once

#include <string>

#include "backends/cuda/products/multiply.h"

namespace headrace::cuda {

struct Schedule {
  TileShape shape = kSm80Tile;
  int splits = 1;
  bool paired = false;
  bool has_partials = false;
  double estimate_ns = 0;
  bool is_late = false;  // In its epilogues.

  bool is_sm90() const { return shape != kSm80Tile; }
  std::string sm90_name() const;
};

// `needs_partials`: the tiles cannot apply this product's epilogue.
Schedule choose_schedule(const Product& product, bool on_sm90, bool needs_partials, int sm_count);
// Fills in the tiling and each part's place in it.
void apply_schedule(const Schedule& schedule, Product& product);

// Splitting the depth only serves to occupy idle SMs.
int most_splits(const Tiling& tiling, int64_t slices, int sm_count);
// For writing the partial sums and for launch_finish.
double finish_ns(const Product& product, int splits);
double pack_ns(int64_t bytes);

}  // namespace headrace::cuda

// The kernels that compute a Product. Both multiplying kernels need x and the weights as aligned vectors.
#pragma once

#include <array>

#include "backends/cuda/device.h"
#include "backends/cuda/products/product.h"

namespace headrace::cuda {

struct TileShape {
  int rows = 0, columns = 0;
  int step_bytes = 128;  // Of the depth.
  // Two warpgroups take whole tiles in turn, so that one stores while the other multiplies. Otherwise they halve each.
  bool alternates = false;

  constexpr bool can_gate() const { return columns % (2 * kBandColumns) == 0; }
  bool operator==(const TileShape&) const = default;
};

inline constexpr TileShape kSm80Tile{.rows = 128, .columns = 128, .step_bytes = 64};
inline constexpr std::array kSm90Tiles{
    TileShape{128, 64},
    TileShape{128, 160},
    TileShape{.rows = 128, .columns = 128, .alternates = true},
    TileShape{.rows = 128, .columns = 160, .alternates = true},
    TileShape{128, 256},
    TileShape{256, 128},
    TileShape{256, 160},
    TileShape{128, 96},
    TileShape{128, 128},
};

void launch_multiply_sm80(const Product& product, cudaStream_t stream);

// Whether tensor maps can describe the product. Its weights must also be readable in whole bands.
bool fits_sm90(const Product& product);
// If `paired`, two blocks share each load of the weights, and the row tiles are even in number.
void launch_multiply_sm90(const Product& product, const TileShape& shape, bool paired, int sm_count,
                          cudaStream_t stream);

// Adds up the partial sums, in a fixed order, and applies the epilogue.
void launch_finish(const Product& product, cudaStream_t stream);

}  // namespace headrace::cuda

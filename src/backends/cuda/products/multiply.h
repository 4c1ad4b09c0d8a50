// The kernels that compute a Product. Both multiplying kernels need x and the weights as aligned vectors.
#pragma once

#include <array>

#include "backends/cuda/device.h"
#include "backends/cuda/products/product.h"

namespace headrace::cuda {

constexpr int kTileRows = 128;

struct TileShape {
  int columns = 0;
  int step_bytes = 128;  // Of the depth.
  // Two warpgroups take whole tiles in turn, so that one stores while the other multiplies. Otherwise they halve each.
  bool alternates = false;

  constexpr bool can_gate() const { return columns % (2 * kBandColumns) == 0; }
  // Only large products gain from a scale or from fp8.
  constexpr bool can_scale() const { return alternates || columns == 256; }
  bool operator==(const TileShape&) const = default;
};

inline constexpr TileShape kSm80Tile{.columns = 128, .step_bytes = 64};
// From the narrowest to the widest. 160 divides the UNets' widths.
inline constexpr std::array kSm90Tiles{
    TileShape{.columns = 64},
    TileShape{.columns = 96},
    TileShape{.columns = 128, .alternates = true},
    TileShape{.columns = 160},
    TileShape{.columns = 160, .alternates = true},
    TileShape{.columns = 256},
};
// This tile is too large for turns, but can do its epilogue during the first steps of the next one.
inline constexpr TileShape kLateTile = kSm90Tiles.back();
constexpr int kLateSteps = kLateTile.columns / kBandColumns;

void launch_multiply_sm80(const Product& product, cudaStream_t stream);

// Whether tensor maps can describe the product. Its weights must also be readable in whole bands.
bool fits_sm90(const Product& product);
// If `paired`, two blocks share each load of the weights, and the row tiles are even in number.
void launch_multiply_sm90(const Product& product, const TileShape& shape, bool paired, int sm_count,
                          cudaStream_t stream);

// The same for a product that scales its sums, with no partial sums and a shape that can.
void launch_multiply_scaled_sm90(const Product& product, const TileShape& shape, bool paired, int sm_count,
                                 cudaStream_t stream);
void launch_multiply_fp8_sm90(const Product& product, const TileShape& shape, bool paired, int sm_count,
                              cudaStream_t stream);
// And for 16-bit matrices with no addend and no partial sums, in kLateTile and at least kLateSteps.
void launch_multiply_late_sm90(const Product& product, const TileShape& shape, bool paired, int sm_count,
                               cudaStream_t stream);

// Adds up the partial sums, in a fixed order, and applies the epilogue.
void launch_finish(const Product& product, cudaStream_t stream);

}  // namespace headrace::cuda

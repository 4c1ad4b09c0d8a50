#include "backends/vulkan/kernels/tiling.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <span>

#include "core/error.h"
#include "core/layout.h"

namespace headrace::vulkan {
namespace {

constexpr Tile kMatrixTiles[] = {
    {128, 128, 64, 32, 4, 0.7},      {128, 64, 32, 32, 8, 0.6},        {64, 64, 32, 32, 4, 0.45},
    {64, 32, 16, 16, 4, 0.2},        {256, 128, 64, 64, 4, 1.4, true}, {128, 128, 64, 32, 4, 1.1, true},
    {128, 16, 16, 16, 4, 0.3, true},
};
constexpr Tile kFmaTiles[] = {{128, 64, 8, 8, 8, 1}, {64, 64, 4, 8, 4, 0.75}, {128, 32, 4, 8, 4, 0.7}};

// In one core's cycles.
constexpr double kMatrixProductsPerCycle = 640, kFmaProductsPerCycle = 80;
constexpr double kStepLatency = 700, kStepsOfOverhead = 6, kFinishLatency = 6000, kFinishBytesPerCycle = 12;
constexpr int64_t kHaloLine = 16;
constexpr int64_t kLeastStepsInSplit = 4, kMostSumsBytes = 32 << 20;

std::optional<Tiling> fit(const Tile& tile, bool uses_matrices, const Traits& traits) {
  const int64_t parts = tile.rows / tile.part_rows * (tile.columns / tile.part_columns);
  const int64_t lanes = uses_matrices ? traits.lanes : 1;
  const int64_t halo_vectors =
      tile.has_halo ? (tile.rows / kHaloLine + 2) * (kHaloLine + 2) * (tile.row_vectors + 1) : 0;
  const auto vectors = [&](int64_t stages) {
    return halo_vectors + ((tile.has_halo ? 0 : tile.rows) + tile.columns) * (stages * tile.row_vectors + 1);
  };
  const int64_t strip_vectors = uses_matrices ? parts * traits.matrix->rows * (tile.part_columns / 4 + 1) : 0;
  Tiling tiling{tile, parts * lanes, vectors(2) * kVectorBytes <= traits.shared_bytes ? 2 : 1};
  if (getenv("VK_ONE_STAGE")) tiling.stages = 1;
  tiling.shared_vectors = std::max(vectors(tiling.stages), strip_vectors);
  if ((!getenv("VK_TILE") && tile.part_rows * tile.part_columns > traits.accumulators * lanes) ||
      tiling.threads > traits.most_threads || tiling.shared_vectors * kVectorBytes > traits.shared_bytes) {
    return {};
  }
  return tiling;
}

double estimate_cycles(const ProductSizes& sizes, const Tiling& tiling, const Traits& traits) {
  const Tile& tile = tiling.tile;
  const int64_t tiles = sizes.planes * tiling.tiles_down * ceil_div(sizes.columns, tile.columns);
  const int64_t on_each_core = ceil_div(tiles * tiling.splits, traits.units);
  const int64_t at_once = std::clamp<int64_t>(2 * 128 * 128 / (tile.rows * tile.columns), 2, 4);
  const auto products =
      static_cast<double>(tile.rows * tile.columns * tile.row_vectors * (sizes.uses_matrices ? 8 : 4));
  const double busy =
      products / tile.efficiency / (sizes.uses_matrices ? kMatrixProductsPerCycle : kFmaProductsPerCycle);
  const double step = std::max(busy * static_cast<double>(on_each_core),
                               (kStepLatency + busy / 2) * static_cast<double>(ceil_div(on_each_core, at_once)));
  const double cycles =
      step *
      (static_cast<double>(ceil_div(tiling.split_depth, tile.row_vectors) * (tile.has_halo ? sizes.halo->taps : 1)) +
       kStepsOfOverhead);
  if (tiling.splits == 1) return cycles;
  const auto sums_bytes = static_cast<double>(tiling.splits * sizes.planes * sizes.rows * sizes.columns * 4);
  return cycles + kFinishLatency + 2 * sums_bytes / kFinishBytesPerCycle / traits.units;
}

}  // namespace

std::vector<Tiling> fitting_tilings(bool uses_matrices, bool with_halos, const Traits& traits) {
  std::span<const Tile> tiles = uses_matrices ? std::span<const Tile>(kMatrixTiles) : kFmaTiles;
  Tile forced{};
  if (const char* text = getenv("VK_TILE")) {
    sscanf(text, "%ld,%ld,%ld,%ld,%ld", &forced.rows, &forced.columns, &forced.part_rows, &forced.part_columns,
           &forced.row_vectors);
    forced.has_halo = getenv("VK_HALO");
    tiles = {&forced, 1};
  }
  std::vector<Tiling> tilings;
  for (const Tile& tile : tiles) {
    const std::optional<Tiling> tiling = fit(tile, uses_matrices, traits);
    if (tiling && (with_halos || !tile.has_halo)) tilings.push_back(*tiling);
  }
  return tilings;
}

Tiling choose_tiling(const ProductSizes& sizes, const Traits& traits) {
  std::optional<Tiling> best;
  double best_cycles = 0;
  for (Tiling& tiling : fitting_tilings(sizes.uses_matrices, sizes.halo.has_value(), traits)) {
    const Tile& tile = tiling.tile;
    const HaloSizes halo = tile.has_halo ? *sizes.halo : HaloSizes{.taps = 1};
    tiling.tiles_down =
        tile.has_halo ? halo.images * ceil_div(halo.height, tile.rows / kHaloLine) * ceil_div(halo.width, kHaloLine)
                      : ceil_div(sizes.rows, tile.rows);
    const int64_t depth = sizes.depth / halo.taps;
    const int64_t steps = ceil_div(depth, tile.row_vectors);
    for (const int64_t splits : {1, 2, 3, 4, 6, 8, 12, 16, 24}) {
      if (getenv("VK_SPLITS") && atoi(getenv("VK_SPLITS")) != splits) continue;
      const bool is_too_many = splits * kLeastStepsInSplit > steps * halo.taps ||
                               splits * sizes.planes * sizes.rows * sizes.columns * 4 > kMostSumsBytes;
      if (splits > 1 && (!sizes.may_split || is_too_many)) break;
      tiling.split_depth = ceil_div(steps, splits) * tile.row_vectors;
      tiling.splits = ceil_div(depth, tiling.split_depth);
      const double cycles = estimate_cycles(sizes, tiling, traits);
      if (best && cycles >= best_cycles) continue;
      best = tiling;
      best_cycles = cycles;
    }
  }
  if (!best) throw InternalError("No tile of a product fits this Vulkan device.");
  return *best;
}

}  // namespace headrace::vulkan

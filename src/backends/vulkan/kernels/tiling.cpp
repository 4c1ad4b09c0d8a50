#include "backends/vulkan/kernels/tiling.h"

#include <algorithm>
#include <span>

#include "core/error.h"
#include "core/layout.h"

namespace headrace::vulkan {
namespace {

// The rates and times are from an H200, where a core's workgroups have 64 KiB of shared memory between them.
constexpr Tile kMatrixTiles[] = {{128, 160, 32, 80, 8, 700, 1},       {128, 128, 64, 64, 4, 670, 2},
                                 {128, 128, 64, 32, 8, 650, 1},       {128, 64, 32, 32, 8, 460, 2},
                                 {64, 64, 32, 32, 8, 330, 3},         {64, 32, 16, 16, 4, 150, 4},
                                 {256, 128, 64, 64, 4, 790, 1, true}, {128, 160, 32, 80, 8, 740, 1, true},
                                 {128, 128, 64, 32, 8, 660, 1, true}, {128, 16, 16, 16, 4, 150, 3, true}};
constexpr Tile kFmaTiles[] = {
    {128, 128, 8, 8, 8, 72, 1}, {128, 64, 8, 8, 8, 64, 2}, {64, 64, 4, 8, 4, 55, 4}, {128, 32, 4, 8, 4, 48, 4}};

// In one core's cycles. A step waits for weights that come from memory, not from the cache.
constexpr double kStepLatency = 1300, kTileLatency = 4000, kCyclesPerResult = 0.3;
constexpr double kFinishLatency = 5000, kFinishBytesPerCycle = 18;
// A core with room for another workgroup loses this part of that one's time.
constexpr double kCostOfIdleRoom = 0.25;
constexpr int64_t kHaloLine = 16;
constexpr int64_t kLeastStepsInSplit = 4, kMostSumsBytes = 32 << 20;

std::optional<Tiling> fit(const Tile& tile, bool uses_matrices, const Traits& traits) {
  const int64_t parts = tile.rows / tile.part_rows * (tile.columns / tile.part_columns);
  const int64_t lanes = uses_matrices ? traits.lanes : 1;
  const int64_t rows = tile.has_halo ? (tile.rows / kHaloLine + 2) * (kHaloLine + 2) : tile.rows;
  const int64_t strip_vectors = uses_matrices ? parts * traits.matrix->rows * (tile.part_columns / 4 + 1) : 0;
  const Tiling tiling{tile, parts * lanes, std::max((rows + tile.columns) * (tile.row_vectors + 1), strip_vectors)};
  if (tile.part_rows * tile.part_columns > traits.accumulators * lanes || tiling.threads > traits.most_threads ||
      tiling.shared_vectors * kVectorBytes > traits.shared_bytes) {
    return {};
  }
  return tiling;
}

// Of `count` workgroups that share a core.
double wave_cycles(int64_t count, const ProductSizes& sizes, const Tiling& tiling) {
  if (count == 0) return 0;
  const Tile& tile = tiling.tile;
  const auto results = static_cast<double>(tile.rows * tile.columns);
  const auto depth = static_cast<double>(tile.row_vectors * (sizes.uses_matrices ? 8 : 4));
  const double turns = static_cast<double>(count) + kCostOfIdleRoom * static_cast<double>(tile.at_once - count);
  const int64_t steps = ceil_div(tiling.split_depth, tile.row_vectors) * (tile.has_halo ? sizes.halo->taps : 1);
  return kTileLatency + static_cast<double>(count) * results * kCyclesPerResult +
         static_cast<double>(steps) * std::max(turns * results * depth / tile.rate, kStepLatency);
}

double estimate_cycles(const ProductSizes& sizes, const Tiling& tiling, const Traits& traits) {
  const Tile& tile = tiling.tile;
  const int64_t tiles = sizes.planes * tiling.tiles_down * ceil_div(sizes.columns, tile.columns);
  const int64_t on_each_core = ceil_div(tiles * tiling.splits, traits.units);
  const int64_t full_waves = on_each_core / tile.at_once;
  const double cycles = static_cast<double>(full_waves) * wave_cycles(tile.at_once, sizes, tiling) +
                        wave_cycles(on_each_core % tile.at_once, sizes, tiling);
  if (tiling.splits == 1) return cycles;
  const auto sums_bytes = static_cast<double>(tiling.splits * sizes.planes * sizes.rows * sizes.columns * 4);
  return cycles + kFinishLatency + 2 * sums_bytes / kFinishBytesPerCycle / traits.units;
}

}  // namespace

std::vector<Tiling> fitting_tilings(bool uses_matrices, bool with_halos, const Traits& traits) {
  const std::span<const Tile> tiles = uses_matrices ? std::span<const Tile>(kMatrixTiles) : kFmaTiles;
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
    for (const int64_t splits : {1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24}) {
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

#include "backends/cuda/products/schedule.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

namespace headrace::cuda {
namespace {

int64_t column_tiles(const Part& part, const TileShape& shape) { return ceil_div(part.columns, shape.columns); }

Tiling tile(const Product& product, const Schedule& schedule) {
  const int64_t step_depth = schedule.shape.step_bytes / size_bytes(product.operand_dtype());
  const int64_t row_tiles = ceil_div(product.rows / product.slices, kTileRows);
  int64_t columns = 0;
  for (const Part& part : std::span(product.parts, product.part_count)) columns += column_tiles(part, schedule.shape);
  // A tensor copy cannot cross from one tap to the next.
  const int64_t steps = schedule.is_sm90() ? product.taps() * ceil_div(product.channels, step_depth)
                                           : ceil_div(product.depth(), step_depth);
  return {static_cast<int>(round_up(row_tiles, schedule.paired ? 2 : 1)), static_cast<int>(columns),
          static_cast<int>(steps), schedule.splits};
}

double sm80_ns(const Product& product, const Tiling& tiling, int sm_count) {
  constexpr double kTensorStepNs = 850;
  constexpr double kExactStepNs = 2900;
  constexpr int64_t kBlocksPerSm = 2;
  constexpr int64_t kEndSteps = 4;  // What a block's start and end cost.
  const int64_t waves = ceil_div(product.slices * tiling.tiles() * tiling.splits, kBlocksPerSm * sm_count);
  const int64_t steps = waves * (ceil_div(tiling.steps, tiling.splits) + kEndSteps);
  return static_cast<double>(steps) * (product.is_exact() ? kExactStepNs : kTensorStepNs);
}

// The slower of one SM's multiplications and all SMs' loads from L2, and then the epilogues that nothing hides.
double sm90_ns(const TileShape& shape, const Tiling& tiling, bool is_late, int sm_count) {
  constexpr double kMultiplyColumnNs = 2.36;  // In one step.
  constexpr double kLoadRowNs = 1.8;          // Of either operand in one step, when every SM loads.
  constexpr double kStoreColumnNs = 11.2;
  constexpr double kLoneWarpgroupFactor = 1.63;
  constexpr double kLateFactor = 0.25;
  const int64_t blocks = int64_t{tiling.tiles()} * tiling.splits;
  const auto waves = static_cast<double>(ceil_div(blocks, sm_count));
  const auto steps = static_cast<double>(ceil_div(tiling.steps, tiling.splits));
  const double multiplies = waves * shape.columns * kMultiplyColumnNs;
  const double loads = static_cast<double>(blocks) / sm_count * (kTileRows + shape.columns) * kLoadRowNs;
  const double epilogues = shape.alternates ? kLoneWarpgroupFactor : 1 + (waves - 1) * (is_late ? kLateFactor : 1);
  return steps * std::max(multiplies, loads) + epilogues * shape.columns * kStoreColumnNs;
}

// Shallow tiles gain nothing over narrower ones in turns.
bool can_be_late(const Product& product, const TileShape& shape, const Tiling& tiling, int sm_count) {
  const bool is_bare_gate = product.gated && product.activation == Activation::kNone;
  return shape == kLateTile && tiling.steps >= 2 * kLateSteps && tiling.tiles() > sm_count &&
         size_bytes(product.dtype) == 2 && product.is_of_matrices() && !product.turned_weights &&
         !product.scales_sums() && !product.has_addend && !is_bare_gate;
}

// Sharing the weights' loads saves a tenth or more in deep convolutions, and where two row tiles stream a large weight.
// A transformer's long, deep products gain up to a sixth too. The widest tile is not bound by its loads, except a
// little in fp8, but in those products it saves power. Elsewhere pairing costs up to a microsecond.
bool pairing_pays(const Product& product, const TileShape& shape, const Tiling& tiling, int sm_count) {
  constexpr int kDeepSteps = 64;
  constexpr int64_t kLongDepth = 3072, kManyWaves = 3;
  const int64_t columns = int64_t{tiling.column_tiles} * tiling.splits;
  const int64_t waves = ceil_div(tiling.row_tiles * columns, sm_count);
  const bool adds_wave = ceil_div(round_up(tiling.row_tiles, 2) * columns, sm_count / 2 * int64_t{2}) > waves;
  if (tiling.row_tiles == 1 || adds_wave) return false;
  if (product.taps() == 1 && product.depth() >= kLongDepth && waves >= kManyWaves) return true;
  if (shape == kSm90Tiles.back() && !product.is_fp8) return false;
  return (product.taps() > 1 && tiling.steps >= kDeepSteps) || (tiling.row_tiles == 2 && waves > 1);
}

}  // namespace

std::string Schedule::sm90_name() const {
  return fmt::format("wgmma_{}x{}{}{}{}", kTileRows, shape.columns, shape.alternates ? "_turns" : "",
                     is_late ? "_late" : "", paired ? "_paired" : "");
}

int most_splits(const Tiling& tiling, int64_t slices, int sm_count) {
  constexpr int64_t kMaxSplits = 32;
  constexpr int64_t kMaxWaves = 2;
  return static_cast<int>(
      std::min<int64_t>({kMaxSplits, tiling.steps, ceil_div(kMaxWaves * sm_count, slices * tiling.tiles())}));
}

double finish_ns(const Product& product, int splits) {
  constexpr double kLaunchNs = 1400;
  constexpr double kSumNs = 0.0036;
  int64_t columns = 0;
  for (const Part& part : std::span(product.parts, product.part_count)) columns += part.columns;
  return kLaunchNs + static_cast<double>(product.rows * columns) * splits * kSumNs;
}

double pack_ns(int64_t bytes) {
  constexpr double kLaunchNs = 3200;
  constexpr double kByteNs = 0.0009;
  return kLaunchNs + static_cast<double>(bytes) * kByteNs;
}

Schedule choose_schedule(const Product& product, bool on_sm90, bool needs_partials, int sm_count) {
  Schedule best{.estimate_ns = std::numeric_limits<double>::infinity()};
  for (const TileShape& shape : on_sm90 ? std::span<const TileShape>(kSm90Tiles) : std::span(&kSm80Tile, 1)) {
    Tiling tiling = tile(product, {.shape = shape});
    for (const int most = most_splits(tiling, product.slices, sm_count); tiling.splits <= most; ++tiling.splits) {
      const bool has_partials = needs_partials || tiling.splits > 1;
      if (product.gated && !has_partials && !shape.can_gate()) continue;
      if (has_partials ? product.is_fp8 : on_sm90 && product.scales_sums() && !shape.can_scale()) continue;
      const bool is_late = !has_partials && can_be_late(product, shape, tiling, sm_count);
      const double estimate_ns =
          (on_sm90 ? sm90_ns(shape, tiling, is_late, sm_count) : sm80_ns(product, tiling, sm_count)) +
          (has_partials ? finish_ns(product, tiling.splits) : 0);
      if (estimate_ns >= best.estimate_ns) continue;
      best = {shape,        tiling.splits, on_sm90 && pairing_pays(product, shape, tiling, sm_count),
              has_partials, estimate_ns,   is_late};
    }
  }
  return best;
}

void apply_schedule(const Schedule& schedule, Product& product) {
  product.tiling = tile(product, schedule);
  int64_t first = 0;
  for (Part& part : std::span(product.parts, product.part_count)) {
    part.first_column_tile = static_cast<int>(first);
    first += column_tiles(part, schedule.shape);
  }
}

}  // namespace headrace::cuda

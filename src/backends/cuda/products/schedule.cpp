#include "backends/cuda/products/schedule.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

namespace headrace::cuda {
namespace {

constexpr int kMaxSplits = 32;

int64_t column_tiles(const Part& part, const TileShape& shape) { return ceil_div(part.columns, shape.columns); }

Tiling tile(const Product& product, const Schedule& schedule) {
  const int64_t step_depth = schedule.shape.step_bytes / size_bytes(product.dtype);
  const int64_t row_tiles = ceil_div(product.rows / product.slices, schedule.shape.rows);
  int64_t columns = 0;
  for (const Part& part : std::span(product.parts, product.part_count)) columns += column_tiles(part, schedule.shape);
  // A tensor copy cannot cross from one tap to the next.
  const int64_t steps = schedule.is_sm90() ? product.taps() * ceil_div(product.channels, step_depth)
                                           : ceil_div(product.depth(), step_depth);
  return {static_cast<int>(round_up(row_tiles, schedule.paired ? 2 : 1)), static_cast<int>(columns),
          static_cast<int>(steps), schedule.splits};
}

double estimate_clocks(const Product& product, const Schedule& schedule, const Tiling& tiling, int sm_count) {
  const TileShape& shape = schedule.shape;
  const double area = shape.rows * shape.columns;
  const auto waves = static_cast<double>(ceil_div(product.slices * tiling.tiles() * schedule.splits, sm_count));
  const auto steps = static_cast<double>(ceil_div(tiling.steps, schedule.splits));
  double step = std::max(area / 32, (shape.rows + shape.columns) * 128 / 50.0);
  if (!schedule.is_sm90()) step = product.is_exact() ? 3000 : 500;
  const double ends = 1000 + area / 10;
  const double tiles =
      shape.alternates ? waves * std::max(steps * step, ends) + 1.3 * ends : waves * (steps * step + ends);
  return tiles + (schedule.has_partials ? finish_clocks(product, schedule.splits) : 0);
}

}  // namespace

double finish_clocks(const Product& product, int splits) {
  int64_t columns = 0;
  for (const Part& part : std::span(product.parts, product.part_count)) columns += part.columns;
  return 4000 + static_cast<double>(product.rows * columns) * splits / 250;
}

Schedule choose_schedule(const Product& product, bool on_sm90, bool needs_partials, int sm_count) {
  if (getenv("X_TILE") && on_sm90) {
    const int t = atoi(getenv("X_TILE")), splits = atoi(getenv("X_SPLITS"));
    return {t < 0 ? kSm80Tile : kSm90Tiles[t], splits, atoi(getenv("X_PAIR")) != 0, needs_partials || splits > 1};
  }
  Schedule best{.clocks = std::numeric_limits<double>::infinity()};
  for (const TileShape& shape :
       on_sm90 ? std::span(kSm90Tiles.data(), product.dtype == DType::kFloat16 ? 5 : 3) : std::span(&kSm80Tile, 1)) {
    Schedule schedule{.shape = shape};
    const Tiling tiling = tile(product, schedule);
    // Splitting only serves to occupy idle SMs.
    const int64_t most_splits =
        std::min<int64_t>({kMaxSplits, tiling.steps, ceil_div(int64_t{2} * sm_count, product.slices * tiling.tiles())});
    for (; schedule.splits <= most_splits; ++schedule.splits) {
      schedule.has_partials = needs_partials || schedule.splits > 1;
      if (product.gated && !schedule.has_partials && !shape.can_gate()) continue;
      schedule.clocks = estimate_clocks(product, schedule, tiling, sm_count);
      if (schedule.clocks < best.clocks) best = schedule;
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

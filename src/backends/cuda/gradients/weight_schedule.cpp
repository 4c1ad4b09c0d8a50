// Chooses a weight gradient's tile, and how many blocks share the depth of the last tiles, by an estimate of the time.
#include <algorithm>
#include <limits>

#include "backends/cuda/gradients/weight_problem.h"

namespace headrace::cuda {
namespace {

constexpr int kMostSplits = 64;
constexpr int kMostSplitWaves = 3;
constexpr int kSm80BlocksOnSm = 2;

// All were fitted on an H100, and are for one block while the others work too.
double step_ns(const WeightProblem& problem, const WeightTile& tile, bool on_sm90) {
  constexpr double kWgmmaNs = 0.00029;  // For one pixel of one element.
  constexpr double kMmaNs = 0.0011;
  constexpr double kLoadNs = 0.028;  // For one pixel of one channel.
  if (!on_sm90) return kMmaNs * tile.step_pixels * tile.elements();
  const int64_t channels =
      std::min<int64_t>(tile.outs, round_up(problem.outs, 64)) + std::min<int64_t>(tile.ins, round_up(problem.ins, 64));
  return tile.step_pixels * std::max(kWgmmaNs * tile.elements(), kLoadNs * static_cast<double>(channels));
}

double estimate_ns(const WeightProblem& problem, const WeightSchedule& schedule, bool on_sm90, int blocks) {
  constexpr double kStoreNs = 0.1;  // For one element.
  constexpr double kFinishLaunchNs = 2000;
  constexpr double kFinishElementNs = 0.0015;
  const WeightTile& tile = schedule.tile;
  const auto elements = static_cast<double>(std::min<int64_t>(tile.outs, problem.outs) *
                                            std::min<int64_t>(tile.ins, problem.ins) * tile.taps);
  const double store_ns = kStoreNs * elements * (on_sm90 ? 1 : kSm80BlocksOnSm);
  const auto waves_ns = [&](int jobs, int64_t steps) {
    const double multiply_ns = static_cast<double>(steps) * step_ns(problem, tile, on_sm90);
    const double job_ns = tile.alternates ? std::max(multiply_ns - store_ns, 0.0) + store_ns : multiply_ns + store_ns;
    return static_cast<double>(ceil_div(jobs, blocks)) * job_ns;
  };
  const int64_t split_steps = ceil_div(schedule.steps, schedule.splits);
  double total = waves_ns(schedule.whole_tiles, schedule.steps) + waves_ns(schedule.split_jobs(), split_steps);
  if (tile.alternates) total += std::min(store_ns, static_cast<double>(split_steps) * step_ns(problem, tile, on_sm90));
  if (schedule.split_tiles > 0) total += kFinishLaunchNs + kFinishElementNs * elements * schedule.split_jobs();
  return total;
}

WeightSchedule unsplit(const WeightProblem& problem, const WeightTile& tile) {
  const int64_t in_tiles = ceil_div(problem.ins, tile.ins);
  const int64_t steps = tile.taps == 1 ? ceil_div(problem.width.output, tile.step_pixels)
                                       : problem.images * ceil_div(problem.height.output, kPatchSide) *
                                             ceil_div(problem.width.output, kPatchSide);
  return {.tile = tile,
          .in_tiles = static_cast<int>(in_tiles),
          .whole_tiles = static_cast<int>(in_tiles * ceil_div(problem.outs, tile.outs)),
          .steps = static_cast<int>(steps)};
}

}  // namespace

WeightSchedule choose_weight_schedule(const WeightProblem& problem, bool on_sm90, int sm_count) {
  const int blocks = on_sm90 ? sm_count : kSm80BlocksOnSm * sm_count;
  WeightSchedule best;
  double best_ns = std::numeric_limits<double>::infinity();
  const auto consider = [&](const WeightSchedule& schedule) {
    const double ns = estimate_ns(problem, schedule, on_sm90, blocks);
    if (ns < best_ns) std::tie(best, best_ns) = std::pair(schedule, ns);
  };
  using Tiles = std::span<const WeightTile>;
  for (const WeightTile& tile : on_sm90 ? Tiles(kSm90WeightTiles) : Tiles(kSm80WeightTiles)) {
    if (tile.taps != problem.taps()) continue;
    WeightSchedule schedule = unsplit(problem, tile);
    consider(schedule);
    schedule.split_tiles = schedule.whole_tiles % blocks;
    if (schedule.split_tiles == 0) continue;
    schedule.whole_tiles -= schedule.split_tiles;
    const int most = std::min({kMostSplits, schedule.steps, kMostSplitWaves * blocks / schedule.split_tiles});
    for (schedule.splits = 2; schedule.splits <= most; ++schedule.splits) consider(schedule);
  }
  return best;
}

}  // namespace headrace::cuda

#include "split/split.h"

#include <algorithm>

#include "split/strips.h"

namespace headrace {
namespace {

// Each attempt asks for at least this share less than the one before.
constexpr int64_t kLeastStepDivisor = 32;

int64_t least_capacity(std::span<const split::Task> tasks) {
  int64_t enough = 0;
  for (const split::Task& task : tasks) enough += std::max(task.bytes, task.unsplit_bytes);
  for (int64_t too_little = -1; enough - too_little > 1 + enough / 256;) {
    const int64_t middle = too_little + (enough - too_little) / 2;
    (split::choose_stages(tasks, middle) ? enough : too_little) = middle;
  }
  return enough;
}

}  // namespace

SplitGraph split_to_fit(const Graph& graph, const Plan& whole, int64_t whole_bytes, int64_t limit_bytes,
                        const MeasureArena& measure, Stored stored) {
  const split::Survey survey(graph, whole, stored);
  // Estimates leave out copies and gaps, so only the real plan can say whether a choice fits.
  int64_t capacity_bytes = limit_bytes;
  while (const auto stages = split::choose_stages(survey.tasks, capacity_bytes)) {
    SplitGraph candidate = split::write_strips(graph, survey, *stages);
    const int64_t excess_bytes = measure(candidate.graph) - limit_bytes;
    if (excess_bytes <= 0) return candidate;
    if (capacity_bytes <= 0) break;
    capacity_bytes -= 1 + std::clamp(excess_bytes, capacity_bytes / kLeastStepDivisor, capacity_bytes / 4);
  }
  // These attempts do not depend on the limit. The tightest estimate need not give the smallest plan.
  SplitGraph smallest{graph};
  int64_t smallest_bytes = whole_bytes;
  const int64_t least_bytes = least_capacity(survey.tasks);
  for (const int64_t slack_bytes : {least_bytes / 2, least_bytes / 4, least_bytes / 16, int64_t{0}}) {
    const auto stages = split::choose_stages(survey.tasks, least_bytes + slack_bytes).value();
    SplitGraph candidate = split::write_strips(graph, survey, stages);
    const int64_t bytes = measure(candidate.graph);
    if (bytes <= limit_bytes) return candidate;
    if (bytes < smallest_bytes) {
      smallest = std::move(candidate);
      smallest_bytes = bytes;
    }
  }
  return smallest;
}

}  // namespace headrace

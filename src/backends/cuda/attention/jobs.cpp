#include "backends/cuda/attention/jobs.h"

#include <algorithm>

#include "core/shape.h"

namespace headrace::cuda {

AttentionJobs whole_jobs(int64_t heads, int64_t queries, int groups) {
  const int64_t in_head = ceil_div(queries, int64_t{groups} * kWarpgroupQueries);
  const auto count = static_cast<int>(heads * in_head);
  return {.count = count, .whole_count = count, .whole_jobs = static_cast<int>(in_head)};
}

AttentionJobs balanced_jobs(int64_t heads, int64_t queries, int groups, int sm_count) {
  AttentionJobs best = whole_jobs(heads, queries, groups);
  // A lone warpgroup has nothing beside which to do its softmax.
  if (groups < 3) return best;
  const int64_t rounds = ceil_div(best.count, sm_count), head_groups = ceil_div(queries, kWarpgroupQueries);
  // A head's groups are exactly those of its jobs, so its whole jobs come in sets on top of a least number.
  const int64_t set = groups - 1, least = head_groups % set;
  if (least * groups > head_groups) return best;
  const int64_t most_sets = (head_groups - least * groups) / (set * groups);
  for (int64_t whole_rounds = rounds - 1; whole_rounds * sm_count >= heads * least; --whole_rounds) {
    const int64_t sets = std::min((whole_rounds * sm_count - heads * least) / set, heads * most_sets);
    const int64_t whole_count = heads * least + sets * set, in_head = least + sets / heads * set;
    const int64_t count = whole_count + (heads * head_groups - whole_count * groups) / set;
    if (count > rounds * sm_count) break;
    best = {static_cast<int>(count), static_cast<int>(whole_count), static_cast<int>(in_head),
            static_cast<int>((head_groups - in_head * groups) / set), static_cast<int>(sets % heads)};
  }
  return best;
}

}  // namespace headrace::cuda

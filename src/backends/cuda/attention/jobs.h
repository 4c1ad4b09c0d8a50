// How the Hopper attention kernels deal out their queries. A job is a group of 64 for each computing warpgroup of a
// block, all of one head. Where whole jobs would leave the last round half empty, some are short by one group.
#pragma once

#include <cstdint>

namespace headrace::cuda {

constexpr int kWarpgroupQueries = 64;

struct AttentionJob {
  int head;  // Counts on through the batch.
  int first_group, groups;
};

// Whole jobs come first, in the list as in each head. A block takes every gridDim.x-th.
struct AttentionJobs {
  int count = 0, whole_count = 0;
  // In each head. But the first `uneven_heads` have more whole jobs, in place of short ones.
  int whole_jobs = 0, short_jobs = 0;
  int uneven_heads = 0;

  // `groups` are those of a whole job: one less of those holds as many queries as `groups` short ones.
  constexpr AttentionJob at(uint32_t index, int groups) const {
    const bool is_whole = index < static_cast<uint32_t>(whole_count);
    const uint32_t in_others = is_whole ? whole_jobs : short_jobs;
    const uint32_t in_uneven = is_whole ? whole_jobs + groups - 1 : short_jobs - groups;
    if (!is_whole) index -= whole_count;
    const bool is_uneven = index < uneven_heads * in_uneven;
    if (!is_uneven) index -= uneven_heads * in_uneven;
    const uint32_t in_head = is_uneven ? in_uneven : in_others;
    const int head = static_cast<int>(index / in_head) + (is_uneven ? 0 : uneven_heads);
    const int place = static_cast<int>(index % in_head);
    if (is_whole) return {head, place * groups, groups};
    return {head, (whole_jobs + (is_uneven ? groups - 1 : 0)) * groups + place * (groups - 1), groups - 1};
  }
};

// Only whole jobs, of which each head's last may run past its queries.
AttentionJobs whole_jobs(int64_t heads, int64_t queries, int groups);
// As many rounds on this many SMs, but as few as possible of them with whole jobs.
AttentionJobs balanced_jobs(int64_t heads, int64_t queries, int groups, int sm_count);

}  // namespace headrace::cuda

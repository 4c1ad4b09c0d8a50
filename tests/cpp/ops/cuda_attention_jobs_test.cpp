// How Hopper's attention deals out its queries. The first two tests need no GPU.
#ifdef HEADRACE_WITH_CUDA

#include "backends/cuda/attention/jobs.h"
#include "choosing_for.h"

namespace headrace::testing {
namespace {

void expect_each_group_once(int heads, int queries, int groups, int sm_count) {
  SCOPED_TRACE(::testing::Message() << heads << " heads, " << queries << " queries, " << groups << ", " << sm_count);
  const cuda::AttentionJobs jobs = cuda::balanced_jobs(heads, queries, groups, sm_count);
  EXPECT_EQ(ceil_div(jobs.count, sm_count), ceil_div(cuda::whole_jobs(heads, queries, groups).count, sm_count));
  std::vector<int64_t> ends(heads);
  for (int index = 0; index < jobs.count; ++index) {
    const cuda::AttentionJob job = jobs.at(index, groups);
    ASSERT_EQ(job.first_group, ends.at(job.head));
    ASSERT_LT(job.first_group * cuda::kWarpgroupQueries, queries);
    ends[job.head] += job.groups;
  }
  EXPECT_GE(*std::ranges::min_element(ends) * cuda::kWarpgroupQueries, queries);
}

TEST(AttentionJobs, EveryQueryIsInOneJob) {
  for (const int heads : {1, 3, 20, 40}) {
    for (int queries = 1; queries < 4200; queries += 61) {
      for (int groups = 1; groups <= 4; ++groups) {
        for (const int sm_count : {2, 114, 132}) expect_each_group_once(heads, queries, groups, sm_count);
      }
    }
  }
}

TEST(AttentionJobs, SdxlEndsWithRoundsOfShortJobs) {
  EXPECT_EQ(ceil_div(cuda::balanced_jobs(40, 1024, 3, 132).whole_count, 132), 1);
  EXPECT_EQ(ceil_div(cuda::balanced_jobs(20, 4096, 3, 132).whole_count, 132), 2);
}

class ShortJobsTest : public OpTest {};
HEADRACE_TEST_ON(ShortJobsTest, {"cuda"}, {DType::kFloat16, DType::kBFloat16});

TEST_P(ShortJobsTest, LastWarpgroupSitsThemOut) {
  if (!with_sms(1).hopper) GTEST_SKIP() << "This needs Hopper.";
  const auto tiling = [&](int sm_count, int groups, int64_t queries, int64_t keys, int64_t size) {
    const cuda::AttentionJobs jobs = cuda::balanced_jobs(4, queries, groups, sm_count);
    EXPECT_GT(jobs.uneven_heads, 0);
    EXPECT_LT(jobs.whole_count, jobs.count);
    const Attention op{.scale = 0.25F};
    const Operands operands{normal({2, queries, 2, size}), normal({2, keys, 2, size}), normal({2, keys, 2, size}),
                            kAbsent};
    return check_chosen_for(with_sms(sm_count), backend(), op, operands, expected_result(op, operands),
                            usual_tolerance(dtype()));
  };
  EXPECT_EQ(tiling(3, 3, 322, 77, 64), "attention_wgmma_192x80x64");
  EXPECT_EQ(tiling(5, 3, 322, 380, 64), "attention_wgmma_192x128x64");
  EXPECT_EQ(tiling(5, 4, 706, 380, 40), "attention_wgmma_256x128x40");
}

}  // namespace
}  // namespace headrace::testing

#endif  // HEADRACE_WITH_CUDA

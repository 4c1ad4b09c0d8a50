// Seeded random graphs through the passes, the planner and each back end, against the unrewritten graph in float64.
#include "engine/random_sketch.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

class RandomGraphTest : public OpTest {};

TEST_P(RandomGraphTest, MatchesTheUnrewrittenGraph) {
  constexpr double kFidelityBound = 1e-4;
  for (uint32_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    const RandomSketch sketch(seed);
    SCOPED_TRACE("seed " + std::to_string(seed));
    EXPECT_FALSE(check_graph(sketch, kFidelityBound).empty());
  }
}

HEADRACE_TEST_EVERY_BACKEND(RandomGraphTest);

}  // namespace
}  // namespace headrace::testing

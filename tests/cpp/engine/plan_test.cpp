#include "plan/plan.h"

#include "core/error.h"
#include "engine/rejection.h"
#include "engine/sketch.h"

namespace headrace::testing {
namespace {

using ::testing::ElementsAre;

class Planner : public ::testing::Test, protected Sketch {
 protected:
  static constexpr int64_t kChannelBytes = int64_t{16} * 16 * 4;

  Plan plan(const Capabilities& capabilities = {}) {
    Plan result = make_plan(run_passes(graph, capabilities), capabilities);
    assign_offsets(result);
    check_plan(result);
    return result;
  }

  static std::vector<std::string_view> names(const Plan& plan) {
    std::vector<std::string_view> result;
    result.reserve(plan.steps.size());
    for (const Step& step : plan.steps) result.push_back(name_of(step.op));
    return result;
  }

  Value channels_last(int64_t channels) { return build::move_axis(graph, input({1, 16, 16, channels}), 3, 1); }

  // Three convolutions in a row: the first two results are in the arena, and both are live in the second step.
  Plan chain() {
    output_image(conv(conv(conv(channels_last(4), 4), 4), 4));
    return plan();
  }
};

TEST_F(Planner, KernelsWorkInPlaceInADensePartOfAConcatenation) {
  const auto arena_bytes = [&](bool is_read_later) {
    graph = {};
    const Value x = conv(channels_last(4), 4);
    const Value joined = conv(build::concat(graph, {channels_last(4), norm(x)}, 0), 4);
    output_image(joined);
    if (is_read_later) output_image(conv(apply(Opcode::kMul, {joined, x}), 4));
    return plan().arena_bytes;
  };
  EXPECT_EQ(arena_bytes(false), 8 * kChannelBytes);
  EXPECT_GE(arena_bytes(true), 12 * kChannelBytes);
}

TEST_F(Planner, ImagesAreCopiedOnlyOnTheWayInAndOut) {
  graph.add_output(conv(apply(Opcode::kSin, {conv(input({1, 4, 16, 16}), 8)}), 4));
  EXPECT_THAT(names(plan()), ElementsAre("copy", "conv2d", "elementwise", "conv2d", "copy"));
}

TEST_F(Planner, SkipConnectionIsWrittenIntoItsConcatenation) {
  const Value skip = conv(channels_last(4), 4);
  output_image(conv(build::concat(graph, {conv(skip, 8), skip}, 1), 4));
  const Plan result = plan();
  EXPECT_THAT(names(result), ElementsAre("conv2d", "conv2d", "conv2d"));
  EXPECT_EQ(result.arena_bytes, 12 * kChannelBytes);
}

TEST_F(Planner, PartIsCopiedIfItIsUsedTwiceOrWouldLoseItsAlignment) {
  const Value x = conv(channels_last(4), 4);
  output_image(build::concat(graph, {x, x}, 1));
  EXPECT_THAT(names(plan()), ElementsAre("conv2d", "copy"));
  output_image(build::concat(graph, {channels_last(1), conv(x, 4)}, 1));
  EXPECT_THAT(names(plan()), ElementsAre("conv2d", "copy", "conv2d", "copy", "copy"));
}

TEST_F(Planner, ShortcutRunsEarlySoThatTheNormCanWorkInPlace) {
  const Value wide = conv(channels_last(4), 16);
  const Value main_path = conv(norm(conv(norm(wide), 8)), 8);
  output_image(conv(add(conv(wide, 8, 1), main_path), 4));
  const Plan result = plan();
  EXPECT_THAT(names(result), ElementsAre("conv2d", "linear", "group_norm", "conv2d", "group_norm", "conv2d", "conv2d"));
  EXPECT_EQ(result.arena_bytes, (16 + 8 + 8) * kChannelBytes);
}

TEST_F(Planner, NothingIsOverwrittenThatIsAlsoReadInAnotherOrder) {
  const Value x = linear(input({16, 16}), 16);
  graph.add_output(linear(add(x, build::permute(graph, x, {1, 0})), 4));
  EXPECT_EQ(plan().arena_bytes, 2 * kChannelBytes);
}

TEST_F(Planner, RecordedStepsTouchNoAddressThatMovesBetweenCalls) {
  Value x = graph.add_input(Layout::row_major({DType::kFloat32, {4, 8}}));
  for (int i = 0; i < 10; ++i) x = linear(x, 8);
  graph.add_output(x);
  const Plan result = plan({.records = true});
  ASSERT_TRUE(result.worth_recording);
  ASSERT_EQ(result.steps.size(), 12);
  EXPECT_EQ(name_of(result.steps.front().op), "copy");
  EXPECT_EQ(name_of(result.steps.back().op), "copy");
}

TEST_F(Planner, CheckerRejectsOverlap) {
  Plan bad = chain();
  for (Buffer& buffer : bad.buffers) buffer.offset_bytes = 0;
  expect_rejected(bad, "overlap");
}

TEST_F(Planner, CheckerRejectsScratchOnALiveBuffer) {
  Plan bad = chain();
  add_scratch(bad, 1, 256);
  expect_rejected(bad, "overlap");
}

TEST_F(Planner, CheckerRejectsOverrunsAndMisalignment) {
  const Plan good = chain();
  Plan bad = good;
  bad.arena_bytes -= 1;
  expect_rejected(bad, "past the arena");
  bad = good;
  bad.buffers[bad.steps[0].result.buffer].offset_bytes += 16;
  expect_rejected(bad, "misaligned");
  bad = good;
  bad.steps[0].result.offset_bytes += 16;
  expect_rejected(bad, "past its buffer");
}

TEST_F(Planner, CheckerRejectsStepsOutOfOrderOrMissing) {
  const Plan good = chain();
  Plan bad = good;
  std::swap(bad.steps[0], bad.steps[1]);
  expect_rejected(bad, "nothing wrote");
  bad = good;
  bad.steps.pop_back();
  expect_rejected(bad, "not filled");
}

}  // namespace
}  // namespace headrace::testing

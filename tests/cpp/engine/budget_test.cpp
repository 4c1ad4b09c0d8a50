#include <regex>

#include "core/error.h"
#include "engine/budgeted.h"
#include "engine/fake_gpu.h"
#include "engine/rejection.h"
#include "engine/sketch.h"
#include "plan/plan.h"

#ifdef HEADRACE_WITH_CPU

namespace headrace::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int64_t kWidth = 64;
constexpr int64_t kLayerBytes = kWidth * kWidth * 4;

// Layers with a skip connection around them all.
Sketch stack(int layers, int64_t rows) {
  Sketch sketch;
  const Value first = sketch.apply(Opcode::kTanh, {sketch.input({rows, kWidth})});
  Value x = first;
  for (int i = 0; i < layers; ++i) {
    const Value matrix = sketch.add_input(as_weight(random_normal({DType::kFloat32, {kWidth, kWidth}}, i, 0, 0.1)));
    x = sketch.apply(Opcode::kTanh, {build::linear(sketch.graph, x, matrix, sketch.weight({kWidth}), false)});
  }
  sketch.graph.add_output(sketch.add(x, first));
  return sketch;
}

struct Model : Budgeted {
  Model(Budget& budget, int layers, int64_t rows = 8) : Budgeted(budget, stack(layers, rows)) {}
};

class Budgets : public ::testing::Test {
 protected:
  Budget& budget_of(int64_t limit_bytes) { return *(budget = std::make_shared<Budget>(device, limit_bytes)); }

  Plan streamed_plan() {
    Model model(budget_of(16 * kLayerBytes), 24);
    model.run();
    return model.executable->plan();
  }

  FakeCard card;
  std::shared_ptr<Device> device = make_fake_gpu(card);
  std::shared_ptr<Budget> budget;
};

TEST_F(Budgets, ModelThatFitsNeverTouchesTheHost) {
  Model model(budget_of(40 * kLayerBytes), 12);
  model.run();
  EXPECT_EQ(card.host_bytes, 0);
  EXPECT_EQ(model.executable->streamed_bytes(), 0);
}

TEST_F(Budgets, EveryLimitIsKeptFromLoadingOnWithRightResults) {
  for (int64_t layers = 4; layers <= 34; layers += 3) {
    card.peak_device_bytes = 0;
    Model model(budget_of(layers * kLayerBytes), 24);
    for (int i = 0; i < 3; ++i) model.run();
    EXPECT_LE(card.peak_device_bytes, layers * kLayerBytes);
    EXPECT_LE(model.executable->held_bytes(), layers * kLayerBytes);
    EXPECT_GE(model.executable->streamed_bytes(), (24 - layers) * kLayerBytes);
    EXPECT_EQ(card.copies_in_flight, 0);
  }
}

TEST_F(Budgets, ModelTooSmallForBlocksLeavesRoomForItsInputAndResult) {
  constexpr int64_t kRows = 2000, kRowsBytes = kRows * kWidth * 4;
  Sketch sketch;
  const Operand rows = random_normal({DType::kFloat32, {kRows, kWidth}}, 0, 0, 0.5);
  sketch.inputs.push_back(rows.tensor);
  const Value first = sketch.apply(Opcode::kTanh, {sketch.graph.add_input(rows.layout)});
  sketch.graph.add_output(sketch.add(sketch.linear(first, kWidth), first));
  for (const int64_t limit_bytes : {5 * kRowsBytes / 2, 11 * kRowsBytes / 4}) {
    card.peak_device_bytes = 0;
    Budgeted model(budget_of(limit_bytes), sketch);
    EXPECT_GT(model.run().split_ops(), 0);
    EXPECT_LE(card.peak_device_bytes + 2 * kRowsBytes, limit_bytes);
  }
}

TEST_F(Budgets, StreamedRunsReplayRecordingsAndMoveNoPages) {
  Model model(budget_of(23 * kLayerBytes), 24);
  model.run();
  const int64_t moves = card.moves;
  for (int i = 0; i < 3; ++i) model.run();
  EXPECT_GT(model.executable->streamed_bytes(), 0);
  EXPECT_EQ(model.executable->replays(), 3);
  EXPECT_EQ(card.moves, moves);
}

TEST_F(Budgets, FetchesAreSpreadOverTheRunAndStartAhead) {
  const Plan plan = streamed_plan();
  ASSERT_GE(plan.fetches.size(), 12);
  EXPECT_LT(plan.fetches.front().wait_step, plan.steps.size() / 4);
  EXPECT_GT(plan.fetches.back().wait_step, plan.steps.size() * 3 / 4);
  for (const Transfer& fetch : plan.fetches) EXPECT_LT(fetch.start_step, fetch.wait_step);
}

TEST_F(Budgets, IdleModelGivesWayAndComesBackWithItsRecordings) {
  Model first(budget_of(24 * kLayerBytes), 12);
  Model second(*budget, 13);
  FakeCard warm;
  for (int round = 0; round < 10; ++round) {
    for (Model* model : {&first, &second}) {
      model->run();
      EXPECT_EQ(model->usage().host_bytes, 0);
    }
    if (round == 1) warm = card;
  }
  EXPECT_GT(card.moves, warm.moves);
  EXPECT_GT(warm.recordings, 0);
  EXPECT_EQ(card.recordings, warm.recordings);
  EXPECT_EQ(card.host_bytes, warm.host_bytes);
  EXPECT_EQ(card.host_bytes, budget->usage().pinned_bytes);
  EXPECT_LE(card.peak_device_bytes, 24 * kLayerBytes);
}

TEST_F(Budgets, LongestIdleModelGoesFirst) {
  Model first(budget_of(22 * kLayerBytes), 8);
  Model second(*budget, 8);
  Model third(*budget, 8);
  for (Model* model : {&second, &first, &third}) model->run();
  EXPECT_EQ(first.usage().host_bytes, 0);
  EXPECT_GT(second.usage().host_bytes, 0);
}

TEST_F(Budgets, IdleArenaGoesBeforeAnyWeights) {
  Model weighty(budget_of(40 * kLayerBytes), 28);
  Model wide(*budget, 3, 256);
  wide.run();
  EXPECT_GT(weighty.usage().host_bytes, 0);
  weighty.run();
  EXPECT_EQ(budget->usage().host_bytes, 0);
  wide.run();
  EXPECT_LE(card.peak_device_bytes, 40 * kLayerBytes);
}

TEST_F(Budgets, BlockThatTheDriverRefusesGoesToTheHost) {
  card.device_capacity_bytes = 12 * kLayerBytes;
  card.withheld_bytes = 6 * kLayerBytes;
  card.admits_withholding = false;
  Model model(budget_of(Budget::kNoLimit), 8);
  EXPECT_GE(model.usage().host_bytes, 2 * kLayerBytes);
  card.withheld_bytes = 0;
  model.run();
}

TEST_F(Budgets, PagesThatTheDriverWithholdsAreNotPlannedFor) {
  card.device_capacity_bytes = 16 * kLayerBytes;
  card.withheld_bytes = 7 * FakeCard::kPageBytes;
  Model model(budget_of(64 * kLayerBytes), 24);
  model.run();
  EXPECT_GT(model.executable->streamed_bytes(), 0);
  const int64_t wanted_bytes = device->free_bytes();
  EXPECT_TRUE(device->give_back_device_memory(wanted_bytes));
  EXPECT_GE(device->free_bytes() - card.withheld_bytes, wanted_bytes);
}

TEST_F(Budgets, ModelThatRunsBetweenOthersIsSplitRatherThanMoveTheirWeights) {
  constexpr int64_t kRows = 1 << 16, kActivationBytes = kRows * kWidth * 4;
  Sketch sketch;
  sketch.graph.add_output(sketch.linear(sketch.linear(sketch.input({kRows, 1}), kWidth), 1));
  const std::shared_ptr<Tenant> other = budget_of(2 * kActivationBytes).add_tenant();
  const std::shared_ptr<Block> weights = budget->allocate(*other, 5 * kActivationBytes / 4);
  Budgeted model(*budget, sketch);
  model.tenant->runs_between_others = true;
  model.fit();
  EXPECT_GT(model.run().split_ops(), 0);
  EXPECT_EQ(card.moves, 0);
  model.tenant->runs_between_others = false;
  model.fit();
  EXPECT_EQ(model.run().split_ops(), 0);
  EXPECT_EQ(weights->place, Place::kHost);
}

TEST_F(Budgets, TensorsThatCannotMoveCountForEveryModel) {
  Model model(budget_of(24 * kLayerBytes), 12);
  model.run();
  const std::shared_ptr<Tenant> other = budget->add_tenant();
  other->fixed_bytes = 14 * kLayerBytes;
  model.run();
  EXPECT_LE(card.device_bytes, 10 * kLayerBytes);
}

TEST_F(Budgets, PlansAgainWhenAnotherProgramHasTakenMemory) {
  Model first(budget_of(24 * kLayerBytes), 12);
  Model second(*budget, 13);
  first.run();
  second.run();
  card.device_capacity_bytes = 10 * kLayerBytes;
  EXPECT_THROW(first.run(), OutOfMemoryError);
  first.fit();
  first.run();
  EXPECT_GT(first.executable->streamed_bytes(), 0);
  EXPECT_LE(card.device_bytes, card.device_capacity_bytes);
}

TEST_F(Budgets, WithNoLimitAModelFitsWhatIsFreeAndNoticesWhenThereIsMore) {
  card.device_capacity_bytes = 12 * kLayerBytes;
  Model model(budget_of(Budget::kNoLimit), 24);
  EXPECT_GT(model.run().streamed_bytes(), 0);
  EXPECT_FALSE(model.executable->is_outgrown());
  card.device_capacity_bytes *= 4;
  EXPECT_TRUE(model.executable->is_outgrown());
  model.fit();
  EXPECT_EQ(model.run().streamed_bytes(), 0);
  EXPECT_EQ(model.usage().host_bytes, 0);
  EXPECT_FALSE(model.executable->is_outgrown());
}

TEST_F(Budgets, ArenaAndThenIdleWeightsAreGivenBackAndReturn) {
  card.device_capacity_bytes = 40 * kLayerBytes;
  Model first(budget_of(Budget::kNoLimit), 8, 128);
  Model second(*budget, 8);
  for (Model* model : {&first, &first, &second}) model->run();
  const int64_t recordings = card.recordings;
  EXPECT_FALSE(device->give_back_device_memory(device->free_bytes()));
  EXPECT_FALSE(device->give_back_device_memory(41 * kLayerBytes));
  EXPECT_GT(device->arena_bytes(), 0);

  EXPECT_TRUE(device->give_back_device_memory(device->free_bytes() + 1));
  EXPECT_EQ(device->arena_bytes(), 0);
  EXPECT_EQ(card.moves, 0);
  const int64_t wanted_bytes = device->free_bytes() + 4 * kLayerBytes;
  EXPECT_TRUE(device->give_back_device_memory(wanted_bytes));
  EXPECT_GE(device->free_bytes(), wanted_bytes);
  EXPECT_EQ(second.usage().host_bytes, 0);

  first.run();
  EXPECT_EQ(first.usage().host_bytes, 0);
  EXPECT_EQ(card.recordings, recordings);
  EXPECT_TRUE(device->give_back_host_memory());
  EXPECT_EQ(card.host_bytes, 0);
}

TEST_F(Budgets, NothingIsGivenBackDuringARun) {
  Model model(budget_of(40 * kLayerBytes), 8);
  model.run([&] { EXPECT_FALSE(device->give_back_device_memory(device->free_bytes() + 1)); });
}

TEST_F(Budgets, PagesThatCannotMoveAreStreamedFromWhereTheyWereMade) {
  card.moves_pages = false;
  Model first(budget_of(16 * kLayerBytes), 8);
  Model second(*budget, 16);
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(first.run().streamed_bytes(), 0);
    EXPECT_GE(second.run().streamed_bytes(), 8 * kLayerBytes);
  }
  EXPECT_LE(card.peak_device_bytes, 16 * kLayerBytes);
}

TEST_F(Budgets, FollowsWeightsThatWereLoadedAgain) {
  Model model(budget_of(12 * kLayerBytes), 24);
  for (int i = 0; i < 2; ++i) model.run();
  model.load();
  for (int i = 0; i < 2; ++i) model.run();
  EXPECT_LE(card.peak_device_bytes, 12 * kLayerBytes);
}

TEST_F(Budgets, CancelledRunLeavesNoCopyInFlight) {
  Model model(budget_of(12 * kLayerBytes), 24);
  const auto cancel = [&] {
    if (card.copies_in_flight > 0) throw std::domain_error("cancelled");
  };
  EXPECT_THROW(model.run(cancel), std::domain_error);
  EXPECT_EQ(card.copies_in_flight, 0);
  model.run();
}

TEST_F(Budgets, RefusalNamesTheLeastThatWouldDo) {
  const auto least_named = [&](int64_t limit_bytes) -> int64_t {
    try {
      Model(budget_of(limit_bytes), 6).run();
    } catch (const OutOfMemoryError& error) {
      std::cmatch match;
      return std::regex_search(error.what(), match, std::regex(R"((\d+) bytes)")) ? std::stoll(match[1]) : -1;
    }
    return 0;
  };
  const int64_t least_bytes = least_named(kLayerBytes);
  EXPECT_EQ(card.moves, 0);
  EXPECT_EQ(least_named(least_bytes - 1), least_bytes);
  EXPECT_EQ(least_named(least_bytes), 0);
}

TEST_F(Budgets, WeightsTooLargeForDeviceAndHostTogetherAreRefused) {
  card.host_capacity_bytes = kHostMarginBytes + 8 * kLayerBytes;
  budget_of(8 * kLayerBytes).require_space(15 * kLayerBytes, 0);
  EXPECT_THAT([&] { budget->require_space(17 * kLayerBytes, 0); },
              ThrowsMessage<OutOfMemoryError>(HasSubstr("Free at least 1 MiB of host memory")));
  budget->require_space(17 * kLayerBytes, 2 * kLayerBytes);
}

TEST_F(Budgets, CallThatTheHostCannotMakeRoomForMovesNothingAndTheNextWorks) {
  Model first(budget_of(24 * kLayerBytes), 12);
  Model second(*budget, 13);
  card.host_capacity_bytes = kHostMarginBytes + card.host_bytes;
  EXPECT_THROW(second.rehearse(), OutOfMemoryError);
  EXPECT_THROW(second.run(), OutOfMemoryError);
  card.host_capacity_bytes *= 2;
  second.rehearse();
  EXPECT_EQ(card.moves, 0);
  second.run();
}

TEST_F(Budgets, CheckerRejectsAReadBeforeTheWait) {
  Plan plan = streamed_plan();
  plan.fetches.pop_back();
  expect_rejected(plan, "nothing wrote");
}

TEST_F(Budgets, CheckerRejectsAWaitAfterTheLastRead) {
  Plan plan = streamed_plan();
  ++plan.fetches.back().wait_step;
  expect_rejected(plan, "outlasts its buffer");
}

TEST_F(Budgets, CheckerRejectsACopyIntoMemoryThatIsInUse) {
  Plan plan = streamed_plan();
  for (Transfer& fetch : plan.fetches) fetch.start_step = 0;
  expect_rejected(plan, "overlap");
}

}  // namespace
}  // namespace headrace::testing

#endif

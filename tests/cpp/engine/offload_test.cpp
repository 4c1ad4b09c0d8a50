// Activations that wait on the host, on a fake GPU.
#include "plan/offload.h"

#include <regex>

#include "core/error.h"
#include "engine/budgeted.h"
#include "engine/fake_gpu.h"
#include "engine/random_sketch.h"
#include "engine/rejection.h"
#include "runtime/residency.h"

#ifdef HEADRACE_WITH_CPU

namespace headrace::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int64_t kRows = 1024, kWidth = 32;
constexpr int64_t kFrameBytes = kRows * kWidth * 4;
constexpr int64_t kLayers = 10;

// Like a video decoder: each layer adds what it was given for the frame before, and every frame reads every weight.
Sketch decoder(int frames = 4) {
  Sketch sketch;
  Graph& graph = sketch.graph;
  std::vector<Value> filters, cache(kLayers, kNoValue), results;
  for (int layer = 0; layer < kLayers; ++layer) filters.push_back(sketch.weight({kWidth, kWidth}));
  const Value spread = sketch.weight({kWidth, 1});
  const Value gather = sketch.weight({1, kWidth});
  for (int frame = 0; frame < frames; ++frame) {
    Value x = build::linear(graph, sketch.input({kRows, 1}), spread, kNoValue, false);
    for (int layer = 0; layer < kLayers; ++layer) {
      const Value earlier = std::exchange(cache[layer], x);
      x = sketch.apply(Opcode::kSilu, {earlier == kNoValue ? x : sketch.add(x, earlier)});
      x = build::linear(graph, x, filters[layer], kNoValue, false);
      x = sketch.apply(Opcode::kTanh, {x});
    }
    results.push_back(build::linear(graph, x, gather, kNoValue, false));
  }
  graph.add_output(build::concat(graph, results, 0));
  return sketch;
}

class Offload : public ::testing::Test {
 protected:
  Budgeted within(int64_t limit_bytes, const GraphCase& sketch = decoder()) {
    budget = std::make_shared<Budget>(device, limit_bytes);
    return {*budget, sketch};
  }

  Plan offloaded_plan() {
    Budgeted model = within(8 * kFrameBytes);
    model.run();
    return model.executable->plan();
  }

  FakeCard card;
  std::shared_ptr<Device> device = make_fake_gpu(card);
  std::shared_ptr<Budget> budget;
};

TEST_F(Offload, IsTheLastWayOfGivingWay) {
  Budgeted model = within(40 * kFrameBytes);
  model.run();
  EXPECT_EQ(model.executable->stored_bytes(), 0);
  EXPECT_EQ(card.host_bytes, 0);
}

TEST_F(Offload, CachesThatExceedTheBudgetWaitOnTheHostAndRunsStillReplay) {
  for (const int64_t frames : {6, 8, 10}) {
    card.peak_device_bytes = 0;
    Budgeted model = within(frames * kFrameBytes);
    model.run();
    const FakeCard warm = card;
    for (int i = 0; i < 2; ++i) model.run();
    EXPECT_GE(model.executable->stored_bytes(), (kLayers - frames) * kFrameBytes + 1);
    EXPECT_LE(card.peak_device_bytes, frames * kFrameBytes);
    EXPECT_EQ(card.moves, warm.moves);
    EXPECT_EQ(card.host_bytes, warm.host_bytes);
    EXPECT_EQ(card.copies_in_flight, 0);
  }
  EXPECT_GT(card.recordings, 0);
  EXPECT_EQ(card.host_bytes, 0);
}

TEST_F(Offload, HostMemoryDoesNotGrowWithTheClip) {
  const auto host_bytes = [&](int frames) { return within(8 * kFrameBytes, decoder(frames)).run().host_bytes(); };
  EXPECT_LE(host_bytes(10), host_bytes(4) + 2 * kFrameBytes);
}

TEST_F(Offload, MostCopiesRunBesideKernels) {
  const Plan plan = offloaded_plan();
  const auto overlaps = [](const Transfer& copy) { return copy.start_step < copy.wait_step; };
  EXPECT_GT(2 * std::ranges::count_if(plan.stores, overlaps), std::ssize(plan.stores));
  EXPECT_GT(2 * std::ranges::count_if(plan.fetches, overlaps), std::ssize(plan.fetches));
}

TEST_F(Offload, ValuesLargerThanTheBudgetAreUsedOnTheHostStripByStrip) {
  constexpr int64_t kImageBytes = 8 * kFrameBytes;
  Sketch sketch;
  const Value first = sketch.linear(sketch.input({8 * kRows, 1}), kWidth);
  Value x = first;
  // More ops than a stage holds, so that some values must be stored.
  for (int i = 0; i < 40; ++i) x = build::softmax(sketch.graph, sketch.add(x, first), 1);
  sketch.graph.add_output(sketch.linear(x, 1));
  Budgeted model = within(kImageBytes / 4, sketch);
  EXPECT_GT(model.run().split_ops(), 0);
  EXPECT_GE(model.executable->host_bytes(), kImageBytes);
  EXPECT_LE(card.peak_device_bytes, kImageBytes / 4);
}

TEST_F(Offload, RandomGraphsAreRightInAnyRoom) {
  int64_t stores = 0;
  for (uint32_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    const RandomSketch sketch(seed);
    const int64_t whole_bytes = Executable(device, sketch.graph).arena_bytes();
    Budgeted model = within(Budget::kNoLimit, sketch);
    model.executable = std::make_unique<Executable>(device, sketch.graph);
    auto residency = std::make_unique<Residency>(model.tenant, model.executable->plan(), OnHost::kActivationsToo);
    residency->plan_for(model.addresses, whole_bytes * (seed % 8) / 8);
    model.executable->keep_within(std::move(residency));
    model.run();
    stores += std::ssize(model.executable->plan().stores);
  }
  EXPECT_GT(stores, 100);
}

TEST_F(Offload, RefusalNamesABudgetThatWorks) {
  std::cmatch match;
  try {
    within(kFrameBytes / 16).run();
    FAIL();
  } catch (const OutOfMemoryError& error) {
    ASSERT_TRUE(std::regex_search(error.what(), match, std::regex(R"((\d+) bytes)")));
    within(std::stoll(match[1])).run();
  }
}

TEST_F(Offload, CallThatTheHostCannotHoldIsRefusedAndTheNextWorks) {
  Budgeted model = within(8 * kFrameBytes);
  card.host_capacity_bytes = kHostMarginBytes + card.host_bytes + kFrameBytes;
  EXPECT_THAT([&] { model.run(); }, ThrowsMessage<OutOfMemoryError>(HasSubstr("of host memory")));
  EXPECT_EQ(card.moves, 0);
  card.host_capacity_bytes *= 2;
  model.run();
}

TEST_F(Offload, HostMemoryIsGivenBackAndMadeAgain) {
  Budgeted model = within(8 * kFrameBytes);
  for (int i = 0; i < 2; ++i) model.run();
  EXPECT_TRUE(device->give_back_host_memory());
  EXPECT_EQ(card.host_bytes, budget->usage().host_bytes);
  for (int i = 0; i < 2; ++i) model.run();
}

TEST_F(Offload, CancelledRunLeavesNoCopyInFlight) {
  Budgeted model = within(8 * kFrameBytes);
  int polls = 0;
  const auto cancel = [&] {
    if (++polls > 30 && card.copies_in_flight > 0) throw std::domain_error("cancelled");
  };
  EXPECT_THROW(model.run(cancel), std::domain_error);
  EXPECT_EQ(card.copies_in_flight, 0);
  model.run();
}

TEST_F(Offload, CheckerRejectsAFetchOfWhatWasNeverStored) {
  Plan plan = offloaded_plan();
  plan.stores.erase(plan.stores.begin());
  expect_rejected(plan, "before its store");
}

TEST_F(Offload, CheckerRejectsReuseOfMemoryThatIsStillBeingStored) {
  Plan plan = offloaded_plan();
  for (Transfer& store : plan.stores) store.wait_step = std::ssize(plan.steps) - 1;
  EXPECT_THROW(check_plan(plan), InternalError);
}

TEST_F(Offload, CheckerRejectsTwoBuffersInOnePlaceOnTheHost) {
  Plan plan = offloaded_plan();
  for (const Transfer& store : plan.stores) plan.buffers[store.target].offset_bytes = 0;
  expect_rejected(plan, "overlap");
}

}  // namespace
}  // namespace headrace::testing

#endif

#include "runtime/fitting.h"
#include "vulkan_test.h"

namespace headrace::testing {
namespace {

class VulkanStreamTest : public VulkanTest {
 protected:
  // Prepares a block of a UNet, and runs nothing.
  void plan_block(DType type, int64_t batch, int64_t height, int64_t width) {
    Graph graph;
    const auto given = [&](const Shape& shape) { return graph.add_input(Layout::row_major({type, shape})); };
    const int64_t positions = height * width;
    Value x = graph.add(GroupNorm{.groups = 32}, {given({batch, positions, 320}), kNoValue, kNoValue});
    x = graph.add(Reshape{.shape = {batch, height, width, 320}}, {x});
    x = graph.add(Conv2d{.pad_before = {1, 1}, .pad_after = {1, 1}},
                  {x, given({320, 320, 3, 3}), given({320}), kNoValue, kNoValue});
    x = graph.add(LayerNorm{}, {graph.add(Reshape{.shape = {batch * positions, 320}}, {x}), kNoValue, kNoValue});
    x = graph.add(Linear{.activation = Activation::kGelu, .gated = true}, {x, given({640, 320}), kNoValue, kNoValue});
    x = graph.add(Reshape{.shape = {batch, positions, 5, 64}}, {x});
    graph.add_output(graph.add(Attention{.scale = 0.125F}, {x, x, x, kNoValue}));
    const Executable executable(own_, graph);
  }
};
HEADRACE_TEST_ON(VulkanStreamTest, {"vulkan"}, {DType::kFloat32});

TEST_P(VulkanStreamTest, OnlyStepsThatDependOnEachOtherHaveABarrierBetweenThem) {
  open();
  GraphCase apart, chain;
  Value last = chain.add_input(normal({40, 64}));
  for (int i = 0; i < 4; ++i) {
    apart.graph.add_output(apart.graph.add(Softmax{}, {apart.add_input(normal({40, 64}))}));
    last = chain.graph.add(Softmax{}, {last});
  }
  chain.graph.add_output(last);
  // The first of each comes after the uploads.
  expect_right(apart);
  EXPECT_EQ(counts_.dispatches, 4);
  EXPECT_EQ(counts_.barriers, 1);
  expect_right(chain);
  EXPECT_EQ(counts_.barriers, 4);
}

TEST(VulkanHazards, WritingWhatWasReadNeedsABarrierAndReadingAgainDoesNot) {
  vulkan::Hazards hazards;
  const auto admit = [&](uint64_t begin, uint64_t end, bool writes) {
    return hazards.admit(std::array{vulkan::Access{{begin, end}, writes}});
  };
  EXPECT_FALSE(admit(0, 8, false));
  EXPECT_FALSE(admit(4, 12, false));
  EXPECT_FALSE(admit(12, 16, true));
  EXPECT_TRUE(admit(11, 12, true));
  EXPECT_FALSE(admit(12, 16, true));
  EXPECT_TRUE(admit(15, 20, false));
}

TEST_P(VulkanStreamTest, LongWorkIsCutIntoShortSubmissionsAndDispatches) {
  const GraphCase test = single_op_case(Softmax{}, {normal({4000, 64})});
  open();
  expect_right(test);
  EXPECT_EQ(counts_.submissions, 1);
  open("flops=4000000,units=1");
  expect_right(test);
  EXPECT_GE(counts_.submissions, 8);
  open("groups=10");
  expect_right(test);
  EXPECT_GE(counts_.dispatches, 12);
  EXPECT_EQ(counts_.barriers, 1);
}

TEST_P(VulkanStreamTest, ANewSizeWantsNoNewPipeline) {
  open();
  for (const DType type : kComputeFloats) {
    plan_block(type, 2, 64, 64);
    const size_t count = context_->pipelines.count();
    for (const int64_t side : {3, 8, 17, 45, 128, 170}) {
      for (const int64_t batch : {1, 2, 8}) plan_block(type, batch, side, side + 5);
    }
    EXPECT_EQ(context_->pipelines.count(), count) << name_of(type);
  }
}

TEST_P(VulkanStreamTest, APlanLargerThanTheLargestBufferIsSplit) {
  constexpr int64_t kLargestBytes = 16 << 20;
  open("buffer=" + std::to_string(kLargestBytes));
  Graph graph;
  const auto given = [&](const Shape& shape) { return graph.add_input(Layout::row_major({dtype(), shape})); };
  Value x = given({1, 512, 512, 4});
  for (const Shape& weight : {Shape{64, 4, 3, 3}, Shape{4, 64, 3, 3}}) {
    x = graph.add(Conv2d{.pad_before = {1, 1}, .pad_after = {1, 1}}, {x, given(weight), kNoValue, kNoValue, kNoValue});
  }
  graph.add_output(x);
  const auto tenant = std::make_shared<Budget>(own_, Budget::kNoLimit)->add_tenant();
  const std::unique_ptr<Executable> fitted = fit_to_budget(tenant, graph, std::vector<const void*>(3));
  EXPECT_GT(fitted->split_ops(), 0);
  EXPECT_LE(fitted->arena_bytes(), kLargestBytes);
  EXPECT_THAT([&] { own_->pager()->allocate(2 * kLargestBytes, Place::kDevice); },
              throws<OutOfMemoryError>("the largest that"));
}

TEST_P(VulkanStreamTest, FreeMemoryCountsWhatIsTaken) {
  open("memory=8388608");
  Pager& pager = *own_->pager();
  std::unique_ptr<Pages> pages = pager.allocate(6 << 20, Place::kDevice);
  EXPECT_EQ(pager.free_bytes(Place::kDevice), 2 << 20);
  EXPECT_THAT([&] { pager.allocate(3 << 20, Place::kDevice); }, throws<OutOfMemoryError>("only 2 MiB free"));
  pages.reset();
  EXPECT_EQ(pager.free_bytes(Place::kDevice), 8 << 20);
}

}  // namespace
}  // namespace headrace::testing

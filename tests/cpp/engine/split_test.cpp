// Split graphs against the unsplit ones in float64, and the limits that their plans keep.
#include "core/error.h"
#include "engine/random_sketch.h"
#include "split/strips.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

constexpr double kFidelityBound = 1e-4;
constexpr size_t kAllTasks = 1000;

class SplitTest : public OpTest {
 protected:
  // Runs the graph in stages of `tasks` tasks, each in `strips` strips. Returns how many ops were split.
  int64_t check_split(const GraphCase& whole, size_t tasks, int64_t strips) const {
    SCOPED_TRACE(std::to_string(tasks) + " tasks in " + std::to_string(strips) + " strips");
    const Graph graph = run_passes(whole.graph, backend().capabilities());
    const split::Survey survey(graph, Plan{}, Stored::kOnDevice);
    std::vector<split::Stage> stages;
    for (size_t begin = 0; begin < survey.tasks.size(); begin += tasks) {
      stages.push_back({begin, std::min(begin + tasks, survey.tasks.size()), strips});
    }
    const SplitGraph split = split::write_strips(graph, survey, stages);
    const RunResult run = run_graph(device(), {split.graph, whole.inputs, whole.numbers});
    const std::vector<HostTensor> expected = evaluate(whole.graph, whole.inputs);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(is_close(run.outputs[i], expected[i], kFidelityBound));
    return split.split_ops;
  }

  // `layer` between two convolutions, down to strips of one line. All `ops` ops must be split.
  void check_between_convolutions(int64_t ops, const std::function<Value(Sketch&, Value)>& layer) const {
    Sketch sketch;
    sketch.graph.add_output(sketch.conv(layer(sketch, sketch.conv(sketch.input({2, 3, 23, 6}), 4)), 2));
    for (const int64_t strips : {2, 5, 64}) EXPECT_EQ(check_split(sketch, kAllTasks, strips), ops);
  }
};
HEADRACE_TEST_EVERY_BACKEND(SplitTest);

Sketch decoder() {
  Sketch sketch;
  Value x = sketch.conv(sketch.input({1, 4, 1024, 128}), 8);
  for (int block = 0; block < 2; ++block) {
    x = sketch.add(x, sketch.conv(sketch.apply(Opcode::kSilu, {sketch.norm(sketch.conv(x, 64, 1))}), 8, 1));
  }
  sketch.output_image(sketch.conv(x, 3));
  return sketch;
}

TEST_P(SplitTest, ConvolutionsHaveHalosAndPadOnlyAtTheEdges) {
  for (const Conv2d& op : {Conv2d{}, Conv2d{.stride = {2, 2}, .pad_after = {1, 1}},
                           Conv2d{.dilation = {3, 1}, .pad_before = {3, 1}, .pad_after = {2, 0}},
                           Conv2d{.stride = {4, 1}, .pad_before = {1, 1}, .pad_after = {1, 1}}}) {
    check_between_convolutions(3, [&](Sketch& sketch, Value x) { return sketch.conv(x, 4, 3, op); });
  }
}

TEST_P(SplitTest, ConvolutionLinesThatLieInThePadding) {
  check_between_convolutions(3, [](Sketch& sketch, Value x) {
    return sketch.conv(x, 4, 3, {.pad_before = {6, 1}, .pad_after = {6, 1}});
  });
}

TEST_P(SplitTest, OneDimensionalConvolutionsPlainAndTransposed) {
  for (const Conv1d& op : {Conv1d{.dilation = 3, .pad_before = 3, .pad_after = 2}, Conv1d{.stride = 2, .pad_after = 1},
                           Conv1d{.stride = 2, .pad_before = 1, .pad_after = 1, .transposed = true},
                           Conv1d{.stride = 6, .pad_after = -2, .transposed = true}}) {
    Sketch sketch;
    const Value x = sketch.conv1d(sketch.conv1d(sketch.input({2, 3, 29}), 4, 3, {}), 4, 4, op);
    sketch.graph.add_output(sketch.conv1d(x, 2, 2, {}));
    for (const int64_t strips : {2, 5, 64}) EXPECT_EQ(check_split(sketch, kAllTasks, strips), 3);
  }
}

TEST_P(SplitTest, NearestResizing) {
  const auto resize = [](const ResizeNearest& op) {
    return [=](Sketch& sketch, Value x) { return build::image_op(sketch.graph, x, op); };
  };
  check_between_convolutions(2, resize({.size = {46, 12}, .step = {0.5F, 0.5F}}));  // An upsampling convolution.
  check_between_convolutions(3, resize({.size = {92, 6}, .step = {0.25F, 1}}));
  check_between_convolutions(3, resize({.size = {45, 6}, .step = {23.F / 45, 1}}));  // A UNet's, at an odd size.
  check_between_convolutions(3, resize({.size = {69, 6}, .step = {1.F / 3, 1}}));
  check_between_convolutions(3, resize({.size = {17, 6}, .step = {1.5F, 1}}));       // The last lines lie past the end.
  check_between_convolutions(2, resize({.size = {37, 6}, .step = {23.F / 37, 1}}));  // No period: computed whole.
}

TEST_P(SplitTest, Pooling) {
  for (const Pool2d& op : {Pool2d{.window = {3, 3}, .stride = {2, 2}, .pad = {1, 1}},
                           Pool2d{.kind = Pool2d::Kind::kMean, .window = {5, 1}, .pad = {2, 0}},
                           Pool2d{.kind = Pool2d::Kind::kMean, .window = {2, 2}, .stride = {2, 2}}}) {
    check_between_convolutions(3, [&](Sketch& sketch, Value x) { return build::image_op(sketch.graph, x, op); });
  }
}

TEST_P(SplitTest, ConcatenationAndSteppedSliceAlongTheCut) {
  check_between_convolutions(3, [](Sketch& sketch, Value x) {
    const Value joined = build::concat(sketch.graph, {x, sketch.input({2, 4, 6, 6})}, 2);
    return build::slice(sketch.graph, joined, 2, 1, 14, 2);
  });
}

TEST_P(SplitTest, GroupNormUsesTheWholeImageEvenFarFromZero) {
  Sketch sketch;
  HostTensor x = random_normal({DType::kFloat32, {2, 8, 37, 5}}, 1, 100, 1);
  // Strips differ in their means, so their own statistics would show.
  for (size_t i = 0; i < x.values.size(); ++i) x.values[i] += static_cast<double>(i % 185) / 32;
  const Value input = sketch.add_input(make_tensor(x.type, x.values));
  const Value weight = sketch.weight({8});
  sketch.graph.add_output(build::group_norm(sketch.graph, input, weight, sketch.weight({8}), {.groups = 2}));
  for (const int64_t strips : {2, 7}) EXPECT_EQ(check_split(sketch, kAllTasks, strips), 1);
}

TEST_P(SplitTest, MaskedAttentionByQueriesAndFeedForwardByRows) {
  Sketch sketch;
  Graph& graph = sketch.graph;
  const Value query = sketch.linear(sketch.input({2, 3, 19, 8}), 8);
  const Value keys = sketch.input({2, 3, 11, 8});
  const Value mixed = build::attention(graph, query, keys, keys, sketch.input({19, 11}), {});
  const Value tokens = build::reshape(graph, build::permute(graph, mixed, {0, 2, 1, 3}), {2, 19, 24});
  const Value normal = build::layer_norm(graph, tokens, kNoValue, kNoValue, 1, {});
  graph.add_output(sketch.add(sketch.linear(sketch.apply(Opcode::kGelu, {sketch.linear(normal, 40)}), 24), tokens));
  for (const int64_t strips : {2, 19}) EXPECT_EQ(check_split(sketch, kAllTasks, strips), 5);
}

TEST_P(SplitTest, RandomGraphsInAnyStages) {
  constexpr uint32_t kGraphs = 120;
  int64_t split_ops = 0;
  for (uint32_t seed = 0; seed < kGraphs && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    split_ops += check_split(RandomSketch(seed), 1 + seed % 11, 2 + seed % 3);
  }
  EXPECT_GT(split_ops, 8 * kGraphs);
}

TEST_P(SplitTest, SurveyCountsTheScratchOfEachKernel) {
  const Graph graph = run_passes(decoder().graph, backend().capabilities());
  Plan plan = make_plan(graph, backend().capabilities());
  const auto unsplit_bytes = [&] {
    int64_t bytes = 0;
    for (const split::Task& task : split::Survey(graph, plan, Stored::kOnDevice).tasks) bytes += task.unsplit_bytes;
    return bytes;
  };
  int64_t expected_bytes = unsplit_bytes();
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (!std::holds_alternative<Conv2d>(plan.steps[i].op)) continue;
    const int64_t scratch_bytes = 1000 * plan.steps[i].result.layout.shape.back();
    add_scratch(plan, i, scratch_bytes);
    expected_bytes += scratch_bytes;
  }
  EXPECT_EQ(unsplit_bytes(), expected_bytes);
}

TEST_P(SplitTest, AnOpThatIsLargeOnlyInItsScratchIsCut) {
  constexpr int64_t kScratchBytes = 1 << 20;
  Sketch sketch;
  sketch.graph.add_output(sketch.linear(sketch.input({512, 8}), 8));
  const Graph graph = run_passes(sketch.graph, backend().capabilities());
  split::Survey survey(graph, Plan{}, Stored::kOnDevice);
  survey.tasks.back().scratch_bytes = kScratchBytes;
  survey.tasks.back().unsplit_bytes += kScratchBytes;
  const auto stages = split::choose_stages(survey.tasks, 3 * kScratchBytes / 4).value();
  EXPECT_GT(split::write_strips(graph, survey, stages).split_ops, 0);
}

TEST_P(SplitTest, APlanThatFitsIsLeftAsItIs) {
  const Graph graph = decoder().graph;
  const Executable whole(device(), graph);
  const Executable limited(device(), graph, whole.arena_bytes());
  EXPECT_EQ(limited.split_ops(), 0);
  EXPECT_EQ(limited.kernel_names(), whole.kernel_names());
}

TEST_P(SplitTest, EveryLimitFromTheLeastUpIsKept) {
  const Graph graph = decoder().graph;
  const int64_t whole_bytes = Executable(device(), graph).arena_bytes();
  const int64_t least_bytes = Executable(device(), graph, 1).arena_bytes();
  EXPECT_LT(least_bytes, whole_bytes / 4);
  for (int64_t limit = least_bytes; limit < whole_bytes; limit += limit / 3) {
    const Executable executable(device(), graph, limit);
    EXPECT_LE(executable.arena_bytes(), limit);
    EXPECT_GT(executable.split_ops(), 0);
  }
}

TEST_P(SplitTest, ALimitBelowTheLeastIsRefusedBeforeAnyWork) {
  const Graph graph = decoder().graph;
  Executable executable(device(), graph, 1);
  const std::vector<const void*> inputs(graph.input_count());
  const std::vector<void*> outputs(1);
  const auto run = [&] { executable.run({.inputs = inputs, .outputs = outputs}); };
  EXPECT_THAT(
      run, ::testing::ThrowsMessage<OutOfMemoryError>(::testing::HasSubstr(std::to_string(executable.arena_bytes()))));
}

}  // namespace
}  // namespace headrace::testing

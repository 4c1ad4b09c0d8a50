// Gradient rules and the expansions of their ops against difference quotients in float64, and the rewrites of training.
#include <numeric>

#include "core/error.h"
#include "engine/sketch.h"
#include "gradients/recompute.h"
#include "support/reference.h"

namespace headrace::testing {
namespace {

using gradients::Recomputation;
using gradients::TrainingGraph;
using ::testing::Contains;
using ::testing::IsSupersetOf;
using ::testing::Not;

double dot(const HostTensor& a, const HostTensor& b) {
  return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
}

std::vector<std::string_view> ops_of(const Graph& graph) {
  std::vector<std::string_view> names;
  for (Value value = 0; value < graph.size(); ++value) {
    if (!is_view(graph[value].op) && !is_given(graph[value].op)) names.push_back(name_of(graph[value].op));
  }
  return names;
}

class Gradients : public ::testing::Test, protected Sketch {
 protected:
  Graph ending_in(Value y) const {
    Graph forward = graph;
    forward.add_output(y);
    return forward;
  }

  // Checks the gradient of every input that y depends on, along a random direction. Returns the planned ops.
  std::vector<std::string_view> check(Value y, const Recomputation& recomputation = {}) {
    const Graph forward = ending_in(y);
    std::vector<int64_t> sources(inputs.size());
    std::iota(sources.begin(), sources.end(), 0);
    const TrainingGraph training = gradients::differentiate(run_passes_before_differentiating(forward), sources, 1);
    const Graph planned = run_passes_after_differentiating(with_recomputation(training, recomputation), capabilities);
    std::vector<HostTensor> given = inputs;
    given.push_back(random_normal(graph.type(y), 100));
    const std::vector<HostTensor> results = evaluate(planned, given);
    EXPECT_FALSE(training.targets.empty());
    for (size_t i = 0; i < training.targets.size(); ++i) {
      const int64_t index = training.targets[i].index;
      const HostTensor direction = random_normal(inputs[index].type, 200 + i);
      const auto loss_at = [&](double distance) {
        std::vector<HostTensor> moved = inputs;
        for (size_t j = 0; j < direction.values.size(); ++j) moved[index].values[j] += distance * direction.values[j];
        return dot(evaluate(forward, moved)[0], given.back());
      };
      constexpr double kStep = 1e-6;
      const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
      // Formulas hold their constants as float32.
      EXPECT_NEAR(dot(results[1 + i], direction), slope, 1e-5 * (1 + std::abs(slope))) << "input " << index;
    }
    return ops_of(planned);
  }

  Value image() { return input({2, 4, 5, 6}); }
  Value half(Value x) { return build::cast(graph, x, DType::kFloat16); }
  Value wide(Value x) { return build::cast(graph, x, DType::kFloat32); }
  void give_every_op_a_kernel() {
    capabilities.has_kernel = [](const Op& op, OperandTypes /*operands*/) { return is_training_op(op); };
  }

  Capabilities capabilities;
};

TEST_F(Gradients, ProductsAndConvolutions) {
  check(linear(input({2, 3, 4}), 5));
  check(build::matmul(graph, input({2, 1, 3, 4}), input({3, 4, 2}), false));
  check(conv(image(), 3));
  check(conv(image(), 3, 1));
  check(conv(image(), 2, 3, {.stride = {2, 3}, .pad_after = {1, 1}}));
  check(conv(image(), 2, 2, {.dilation = {2, 1}, .pad_before = {3, 2}}));
}

TEST_F(Gradients, WeightsAreNotTurnedWhereProductsReadThemAsTheyLie) {
  const Value x = input({3, 8});
  const Value y = add(linear(x, 16), linear(x, 16));
  give_every_op_a_kernel();
  EXPECT_THAT(check(y), Contains("pack_weight"));
  capabilities.has_kernel = [](const Op& op, OperandTypes operands) {
    return is_training_op(op) || (std::holds_alternative<MatMul>(op) && operands.size() == 2);
  };
  const std::vector<std::string_view> ops = check(y);
  EXPECT_THAT(ops, Not(Contains("pack_weight")));
  EXPECT_EQ(std::ranges::count(ops, "matmul"), 2);
  EXPECT_THAT(ops, Not(Contains("elementwise")));
}

TEST_F(Gradients, Norms) {
  const Value normed = build::group_norm(graph, image(), weight({4}), weight({4}), {.groups = 2});
  check(normed);
  check(apply(Opcode::kSilu, {normed}));
  check(build::layer_norm(graph, input({130, 6}), weight({6}), weight({6}), 1, {}));
  check(build::layer_norm(graph, input({3, 6}), weight({6}), kNoValue, 1, {.centered = false}));
}

TEST_F(Gradients, Attention) {
  const auto attended = [&](int64_t keys, bool causal) {
    const Value query = input({2, 2, 5, 4});
    const Value key = input({2, 2, keys, 4});
    return build::attention(graph, query, key, input({2, 2, keys, 4}), kNoValue, {.scale = 0.7F, .causal = causal});
  };
  check(attended(3, false));
  check(attended(5, true));
}

TEST_F(Gradients, RecomputationAddsOpsAndKeepsTheGradients) {
  Value x = image();
  for (int block = 0; block < 4; ++block) x = add(x, conv(apply(Opcode::kSilu, {norm(x)}), 4));
  give_every_op_a_kernel();
  const auto count = [&](const Recomputation& recomputation, std::string_view op) {
    return std::ranges::count(check(x, recomputation), op);
  };
  EXPECT_EQ(count({}, "group_norm"), 4);
  EXPECT_EQ(count({.cheap_ops = true}, "group_norm"), 8);
  EXPECT_GT(count({.cheap_ops = true, .stretches = 2}, "conv2d"), count({.cheap_ops = true}, "conv2d"));
}

TEST_F(Gradients, ANormIsNarrowedOnlyIfNothingReadsItsFloat32Result) {
  const Value normed = build::layer_norm(graph, wide(half(input({3, 8}))), weight({8}), kNoValue, 1, {});
  const auto norm_dtype = [&](Value y) {
    const Graph rewritten = run_passes_before_differentiating(ending_in(y));
    Value value = 0;
    while (rewritten[value].as<LayerNorm>() == nullptr) ++value;
    return rewritten.dtype(value);
  };
  EXPECT_EQ(norm_dtype(half(normed)), DType::kFloat16);
  EXPECT_EQ(norm_dtype(add(half(normed), normed)), DType::kFloat32);
}

TEST_F(Gradients, FrontEndsCannotMakeANormWithWiderWeights) {
  EXPECT_THROW(build::layer_norm(graph, half(input({3, 8})), weight({8}), kNoValue, 1, {}), ShapeError);
  EXPECT_THROW(build::group_norm(graph, half(image()), kNoValue, weight({4}), {}), ShapeError);
}

TEST_F(Gradients, OnlyARoundTripThroughAWiderTypeIsDropped) {
  const Value x = apply(Opcode::kSin, {input({8})});
  EXPECT_EQ(ops_of(run_passes_before_differentiating(ending_in(half(wide(half(x)))))).size(), 2);
  EXPECT_EQ(ops_of(run_passes_before_differentiating(ending_in(wide(half(x))))).size(), 3);
}

TEST_F(Gradients, NarrowedWeightsArePackedOrCastTogetherWhereThereAreKernels) {
  const Value filter = half(weight({8, 4, 3, 3}));
  const Value convolved = build::conv2d(graph, half(image()), filter, half(weight({8})), {});
  const Value y = build::conv2d(graph, convolved, half(weight({8, 8, 2, 2})), half(weight({8})), {});
  const auto ops = [&] { return ops_of(run_passes_after_differentiating(ending_in(y), capabilities)); };
  EXPECT_THAT(ops(), Not(Contains("pack_weight")));
  EXPECT_THAT(ops(), Not(Contains("grouped_cast")));
  give_every_op_a_kernel();
  EXPECT_THAT(ops(), IsSupersetOf({"pack_weight", "pack_weight", "grouped_cast"}));
  EXPECT_THAT(ops(), Not(Contains("elementwise")));
}

}  // namespace
}  // namespace headrace::testing

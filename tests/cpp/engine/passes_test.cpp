// Each rewrite on a match and on a near miss. Every rewritten graph must mean what the original does in float64.
#include "engine/sketch.h"
#include "passes/widen.h"
#include "support/reference.h"

namespace headrace::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Not;

class Passes : public ::testing::Test, protected Sketch {
 protected:
  // The ops that compute, once the passes have run.
  std::vector<std::string_view> kernels(const std::vector<Value>& outputs, std::vector<std::string_view> skipped = {}) {
    Graph original = graph;
    for (const Value output : outputs) original.add_output(output);
    const Graph rewritten = run_passes(original, capabilities, skipped);
    const std::vector<HostTensor> expected = evaluate(original, inputs);
    const std::vector<HostTensor> actual = evaluate(rewritten, inputs);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_LT(relative_l2_error(actual[i], expected[i]), 1e-12);
    std::vector<std::string_view> names;
    for (Value value = 0; value < rewritten.size(); ++value) {
      const Op& op = rewritten[value].op;
      if (!is_view(op) && !is_given(op)) names.push_back(name_of(op));
    }
    return names;
  }

  Value image() { return input({2, 4, 5, 6}); }
  Value silu(Value x) { return apply(Opcode::kSilu, {x}); }

  Capabilities capabilities{.max_grouped_linears = 3};
};

TEST_F(Passes, TwinsAreMergedAndDeadNodesDropped) {
  const Value x = image();
  conv(x, 4);
  EXPECT_THAT(kernels({norm(x), norm(x)}), ElementsAre("group_norm"));
  EXPECT_THAT(kernels({norm(x), norm(x)}, {"merge_twins"}), ElementsAre("group_norm", "group_norm"));
}

TEST_F(Passes, SlicesAreRejoinedOnlyWholeAndInOrder) {
  const Value x = silu(image());
  const auto part = [&](Value whole, int64_t start, int64_t length) {
    return build::slice(graph, whole, 2, start, length);
  };
  const auto joined = [&](Value first, Value second) {
    return kernels({norm(build::concat(graph, {first, second}, 2))});
  };
  EXPECT_THAT(joined(part(x, 0, 2), part(x, 2, 3)), Not(Contains("concat")));
  EXPECT_THAT(joined(part(x, 2, 3), part(x, 0, 2)), Contains("concat"));
  EXPECT_THAT(joined(part(x, 0, 2), part(x, 2, 2)), Contains("concat"));
  EXPECT_THAT(joined(part(x, 0, 2), part(image(), 2, 3)), Contains("concat"));
}

TEST_F(Passes, AConstantCostsNoKernelOfItsOwn) {
  const auto scaled = [&](DType dtype) {
    return apply(Opcode::kSub, {build::constant(graph, 3, {dtype, {}}), silu(image())});
  };
  EXPECT_THAT(kernels({scaled(DType::kFloat32)}), ElementsAre("elementwise"));
  EXPECT_THAT(kernels({scaled(DType::kFloat32)}, {"inline_constants"}), ElementsAre("elementwise", "elementwise"));
  EXPECT_THAT(kernels({scaled(DType::kInt64)}), ElementsAre("elementwise", "elementwise"));
}

TEST_F(Passes, PaddingOfHeightAndWidthFoldsIntoAConvolution) {
  const auto padded_conv = [&](const Shape& after) {
    return conv(graph.add(Pad{.before = {0, 0, 0, 0}, .after = after}, {image()}), 4, 3, {.stride = {2, 2}});
  };
  EXPECT_THAT(kernels({padded_conv({0, 0, 1, 1})}), ElementsAre("conv2d"));
  EXPECT_THAT(kernels({padded_conv({0, 2, 1, 1})}), Contains("concat"));
}

TEST_F(Passes, OnlyExactDoublingFoldsIntoAConvolution) {
  const auto resized = [&](int64_t height) {
    return build::image_op(graph, image(),
                           ResizeNearest{.size = {height, 12}, .step = {5.0F / static_cast<float>(height), 0.5F}});
  };
  EXPECT_THAT(kernels({conv(resized(10), 4)}), ElementsAre("conv2d"));
  EXPECT_THAT(kernels({conv(resized(9), 4)}), ElementsAre("resize_nearest", "conv2d"));
  EXPECT_THAT(kernels({conv(resized(10), 4, 5)}), ElementsAre("resize_nearest", "conv2d"));
}

TEST_F(Passes, UnstridedPointwiseConvolutionIsAProduct) {
  EXPECT_THAT(kernels({conv(image(), 8, 1)}), ElementsAre("linear"));
  EXPECT_THAT(kernels({conv(image(), 8, 1, {.stride = {2, 2}})}), ElementsAre("conv2d"));
}

TEST_F(Passes, LowRankCorrectionIsMergedIntoTheWeightWhereThereAreEnoughRows) {
  const auto adapted = [&](Value x, Value adapter_input) {
    const Value down = build::linear(graph, adapter_input, weight({2, 8}), kNoValue, false);
    const Value up = build::linear(graph, down, weight({12, 2}), kNoValue, false);
    return silu(add(linear(x, 12), apply(Opcode::kMul, {up, input({})})));
  };
  const Value many = input({2, 5, 8});
  const Value few = input({1, 2, 8});
  EXPECT_THAT(kernels({adapted(many, many)}), ElementsAre("elementwise", "linear", "linear"));
  EXPECT_EQ(kernels({adapted(few, few)}).back(), "elementwise");
  EXPECT_EQ(kernels({adapted(many, input({2, 5, 8}))}).back(), "elementwise");

  capabilities.has_kernel = [](const Op& /*op*/, OperandTypes /*operands*/) { return true; };
  EXPECT_THAT(kernels({adapted(many, many)}), ElementsAre("matmul", "linear"));
  EXPECT_THAT(kernels({adapted(few, few)}), ElementsAre("linear", "linear", "matmul", "elementwise"));
}

TEST_F(Passes, NeighboursWithLowRankCorrectionsAreGrouped) {
  capabilities.has_kernel = [](const Op& /*op*/, OperandTypes /*operands*/) { return true; };
  const Value x = input({2, 5, 8});
  const auto corrected = [&](Value y) {
    const Value down = build::linear(graph, x, weight({2, 8}), kNoValue, false);
    return add(y, apply(Opcode::kMul, {build::linear(graph, down, weight({12, 2}), kNoValue, false), input({})}));
  };
  const Value once = corrected(linear(x, 12));
  const Value twice = corrected(corrected(linear(x, 12)));
  EXPECT_THAT(kernels({once, twice}), ElementsAre("matmul", "matmul", "matmul", "grouped_linear"));
}

TEST_F(Passes, GateFusesOnlyWithTheSecondHalfActivated) {
  const Value y = linear(input({2, 3, 4}), 8);
  const Value first = build::slice(graph, y, 2, 0, 4);
  const Value second = build::slice(graph, y, 2, 4, 4);
  const Value gated = apply(Opcode::kMul, {first, apply(Opcode::kGelu, {second})});
  EXPECT_THAT(kernels({gated}), ElementsAre("linear"));
  EXPECT_THAT(kernels({gated, y}), ElementsAre("linear", "elementwise"));
  EXPECT_THAT(kernels({apply(Opcode::kMul, {second, silu(first)})}), ElementsAre("linear", "elementwise"));
}

TEST_F(Passes, ActivationFusesUnlessTheUnfusedValueIsRead) {
  const Value normalised = norm(image());
  EXPECT_THAT(kernels({silu(normalised)}), ElementsAre("group_norm"));
  EXPECT_THAT(kernels({silu(normalised), normalised}), ElementsAre("group_norm", "elementwise"));
  EXPECT_THAT(kernels({silu(silu(conv(image(), 4)))}), ElementsAre("conv2d", "elementwise"));
}

TEST_F(Passes, ShiftMustBeOneNumberForEachSampleAndChannel) {
  EXPECT_THAT(kernels({silu(add(conv(image(), 4), input({2, 4, 1, 1})))}), ElementsAre("conv2d"));
  EXPECT_THAT(kernels({add(conv(image(), 4), input({2, 1, 5, 1}))}), ElementsAre("conv2d", "elementwise"));
  EXPECT_THAT(kernels({add(silu(conv(image(), 4)), input({2, 4, 1, 1}))}), ElementsAre("conv2d", "elementwise"));
}

TEST_F(Passes, ResidualFusesThroughViewsButNotUnderAnActivation) {
  const Value x = image();
  const Value tokens = build::reshape(graph, build::move_axis(graph, x, 1, 3), {2, 30, 4});
  const Value back = build::move_axis(graph, build::reshape(graph, linear(tokens, 4), {2, 5, 6, 4}), 3, 1);
  EXPECT_THAT(kernels({add(x, back)}), ElementsAre("linear"));
  EXPECT_THAT(kernels({add(back, back)}), ElementsAre("linear", "elementwise"));
  EXPECT_THAT(kernels({silu(add(conv(x, 4), x))}), ElementsAre("conv2d", "elementwise"));
}

TEST_F(Passes, ProductsOfOneInputAreGroupedUpToTheDevicesLimit) {
  const Value x = input({40, 8});
  EXPECT_THAT(kernels({linear(x, 4), linear(x, 8), linear(x, 4), linear(x, 4)}),
              ElementsAre("grouped_linear", "linear"));
  EXPECT_THAT(kernels({linear(x, 4), linear(input({40, 8}), 4)}), ElementsAre("linear", "linear"));
}

TEST_F(Passes, DistantProductsAreGroupedOnlyIfTheirResultsAreSmall) {
  const auto apart = [&](int64_t rows) {
    const Value x = input({rows, 8});
    return kernels({linear(x, 4), norm(image()), linear(x, 4)});
  };
  EXPECT_THAT(apart(2), ElementsAre("grouped_linear", "group_norm"));
  EXPECT_THAT(apart(40), Not(Contains("grouped_linear")));
}

TEST_F(Passes, ElementwiseChainsFuseWithinOneDomainAndTheSizeLimit) {
  const Value x = image();
  Value chain = apply(Opcode::kMul, {x, apply(Opcode::kSigmoid, {add(x, image())})});
  EXPECT_THAT(kernels({chain}), ElementsAre("elementwise"));
  const Value truncated = build::cast(graph, build::cast(graph, chain, DType::kInt64), DType::kFloat32);
  EXPECT_THAT(kernels({truncated}), ElementsAre("elementwise", "elementwise"));
  for (size_t i = 0; i < Elementwise::kMaxInstructions; ++i) chain = apply(Opcode::kSin, {chain});
  EXPECT_THAT(kernels({chain}), ElementsAre("elementwise", "elementwise"));
}

TEST_F(Passes, RowsAndActivationFuseIntoALayerNorm) {
  const Value x = input({6, 6});
  const Value normalised = build::layer_norm(graph, x, kNoValue, kNoValue, 1, {});
  const Value scaled = apply(Opcode::kMul, {normalised, weight({6})});
  EXPECT_THAT(kernels({silu(add(scaled, weight({1, 6})))}), ElementsAre("layer_norm"));
  EXPECT_THAT(kernels({add(normalised, weight({6, 1}))}), ElementsAre("layer_norm", "elementwise"));
  EXPECT_THAT(kernels({scaled, normalised}), ElementsAre("layer_norm", "elementwise"));
  const Value transposed = build::permute(graph, normalised, {1, 0});
  EXPECT_THAT(kernels({add(transposed, weight({6, 1}))}), ElementsAre("layer_norm"));
  EXPECT_THAT(kernels({add(transposed, weight({6}))}), ElementsAre("layer_norm", "elementwise"));
}

TEST_F(Passes, WideningAroundANormGoesOnlyIfItIsUndone) {
  const Value x = add_input(random_normal({DType::kBFloat16, {5, 6}}, 1));
  const Value wide = build::layer_norm(graph, build::cast(graph, x, DType::kFloat32), kNoValue, kNoValue, 1, {});
  const auto node_count = [&](DType dtype) {
    Graph narrowed = graph;
    narrowed.add_output(build::cast(narrowed, wide, dtype));
    return run_passes(narrowed, {}).size();
  };
  EXPECT_EQ(node_count(DType::kBFloat16), 2);
  EXPECT_EQ(node_count(DType::kFloat16), 4);
}

TEST_F(Passes, SharedWideningCastJoinsEachReader) {
  const Value wide = build::cast(graph, add_input(random_normal({DType::kBFloat16, {5, 6}}, 1)), DType::kFloat32);
  EXPECT_THAT(kernels({silu(wide), add(wide, wide)}), ElementsAre("elementwise", "elementwise"));
  const Value shared = apply(Opcode::kSin, {wide});
  EXPECT_THAT(kernels({silu(shared), add(shared, shared)}), ElementsAre("elementwise", "elementwise", "elementwise"));
}

TEST_F(Passes, FusedCastStillRounds) {
  const Value x = image();
  graph.add_output(build::cast(graph, build::cast(graph, x, DType::kBFloat16), DType::kFloat32));
  const HostTensor rounded = make_tensor({DType::kBFloat16, graph.shape(x)}, inputs[0].values);
  EXPECT_EQ(evaluate(run_passes(graph, {}), inputs)[0].values, rounded.values);
}

TEST_F(Passes, WideningLeavesFloat16OnlyAtInputsAndOutputs) {
  const Value x = add_input(random_normal({DType::kFloat16, {3, 3}}, 1));
  graph.add_output(silu(build::linear(graph, add(x, x), x, kNoValue, false)));
  const Graph wide = widen_float16(graph);
  std::vector<Value> narrow;
  for (Value value = 0; value < wide.size(); ++value) {
    if (wide.dtype(value) == DType::kFloat16) narrow.push_back(value);
  }
  EXPECT_THAT(narrow, ElementsAre(0, wide.outputs()[0].value));
  EXPECT_EQ(evaluate(wide, inputs)[0].values, evaluate(graph, inputs)[0].values);
}

class Conv1dPasses : public Passes {
 protected:
  // As long as it has channels, so that sizes do not tell the two axes apart.
  Value signal() { return input({2, 6, 6}); }
  Value same_conv(Value x) { return conv1d(x, 6, 3, {.pad_before = 1, .pad_after = 1}); }
  Value number(float value) { return build::constant(graph, value, {DType::kFloat32, {}}); }
  Value mul(Value a, Value b) { return apply(Opcode::kMul, {a, b}); }
  Value leaky(Value x) { return apply(Opcode::kLeakyRelu, {x, number(0.25F)}); }
  Value snake(Value x, Value inside, const Shape& row = {1, 6, 1}) {
    const Value sine = apply(Opcode::kSin, {mul(weight(row), inside)});
    return add(x, mul(weight(row), mul(sine, sine)));
  }
  Value instance_norm(Value x, Value gain = kNoValue, Value shift = kNoValue) {
    return build::group_norm(graph, x, gain, shift, {.groups = 6});
  }
};

TEST_F(Conv1dPasses, PaddingLeakyReluAndSnakeMoveIn) {
  const Value x = signal();
  const auto padded = [&](Value y, const Shape& after) {
    return graph.add(Pad{.before = {0, 0, 2}, .after = after}, {y});
  };
  EXPECT_THAT(kernels({same_conv(padded(leaky(snake(x, x)), {0, 0, 1}))}), ElementsAre("conv1d"));
  EXPECT_THAT(kernels({same_conv(padded(x, {0, 1, 0}))}), Contains("concat"));
  EXPECT_THAT(kernels({same_conv(snake(x, signal()))}), Contains("elementwise"));
  EXPECT_THAT(kernels({same_conv(snake(x, build::permute(graph, x, {0, 2, 1})))}), Contains("elementwise"));
  EXPECT_THAT(kernels({same_conv(snake(x, x, {1, 1, 6}))}), Contains("elementwise"));
  EXPECT_THAT(kernels({same_conv(snake(x, x, {2, 6, 1}))}), Contains("elementwise"));
}

TEST_F(Conv1dPasses, InstanceNormWithStyleBecomesFactors) {
  const auto styled = [&](Value x, const Shape& rows = {2, 6, 1}) {
    return add(mul(add(number(1), input(rows)), x), input(rows));
  };
  const Value y = styled(instance_norm(signal()));
  EXPECT_THAT(kernels({same_conv(snake(y, y))}), ElementsAre("norm_factors", "conv1d"));
  EXPECT_THAT(kernels({same_conv(leaky(instance_norm(signal(), weight({6}), weight({6}))))}),
              ElementsAre("norm_factors", "conv1d"));
  EXPECT_THAT(kernels({same_conv(styled(instance_norm(signal(), weight({6}), weight({6}))))}),
              Contains("norm_factors"));
  EXPECT_THAT(kernels({same_conv(styled(instance_norm(signal()), {2, 1, 6}))}), Contains("group_norm"));
  EXPECT_THAT(kernels({same_conv(styled(norm(signal())))}), Contains("group_norm"));
  EXPECT_THAT(kernels({same_conv(build::permute(graph, instance_norm(signal()), {0, 2, 1}))}), Contains("group_norm"));
}

TEST_F(Conv1dPasses, LayerNormOverTheLengthIsAnInstanceNorm) {
  const auto normalised = [&](Value x, Value gain = kNoValue) {
    return build::layer_norm(graph, x, gain, kNoValue, 1, {});
  };
  const Value x = input({1, 6, 6});
  EXPECT_THAT(kernels({same_conv(mul(normalised(x), input({1, 6, 1})))}), ElementsAre("norm_factors", "conv1d"));
  EXPECT_THAT(kernels({same_conv(normalised(x, weight({6})))}), Contains("layer_norm"));
  EXPECT_THAT(kernels({same_conv(build::permute(graph, normalised(x), {0, 2, 1}))}), Contains("layer_norm"));
}

TEST_F(Conv1dPasses, TwoSumsAndAScaleMoveInOnlyInThatOrder) {
  const auto halved = [&](Value x) { return apply(Opcode::kDiv, {x, number(2)}); };
  const auto summed = [&](Value x) { return add(signal(), add(x, signal())); };
  EXPECT_THAT(kernels({halved(summed(apply(Opcode::kRelu, {same_conv(signal())})))}), ElementsAre("conv1d"));
  EXPECT_THAT(kernels({add(summed(same_conv(signal())), signal())}), ElementsAre("conv1d", "elementwise"));
  EXPECT_THAT(kernels({add(halved(same_conv(signal())), signal())}), ElementsAre("conv1d", "elementwise"));
}

}  // namespace
}  // namespace headrace::testing

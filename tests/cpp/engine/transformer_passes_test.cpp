// The rewrites of a 16-bit transformer's block, each on a match and on a near miss.
#include "engine/sketch.h"
#include "passes/fp8.h"
#include "support/reference.h"

namespace headrace::testing {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Not;

constexpr DType kNarrow = DType::kBFloat16;
constexpr DType kWide = DType::kFloat32;
const Shape kHeads{2, 5, 3, 8};

class TransformerPasses : public ::testing::Test, protected Sketch {
 protected:
  // The ops that compute a result of the output's size, once the passes have run. They may leave out roundings.
  std::vector<std::string_view> large_kernels(Value output, int64_t least_elements = 0) {
    Graph original = graph;
    original.add_output(output);
    rewritten = run_passes(original, capabilities);
    EXPECT_LT(relative_l2_error(evaluate(rewritten, inputs)[0], evaluate(original, inputs)[0]), epsilon(kNarrow));
    std::vector<std::string_view> names;
    for (Value value = 0; value < rewritten.size(); ++value) {
      const Node& node = rewritten[value];
      const bool is_large =
          node.type.elements() >= (least_elements > 0 ? least_elements : graph.type(output).elements());
      if (is_large && !is_view(node.op) && !is_given(node.op)) names.push_back(name_of(node.op));
    }
    return names;
  }

  Value narrow(const Shape& shape) { return add_input(random_normal({kNarrow, shape}, inputs.size())); }
  Value cast(Value x, DType dtype) { return build::cast(graph, x, dtype); }
  Value mul(Value a, Value b) { return apply(Opcode::kMul, {a, b}); }

  Value half(Value x, int64_t parity) {
    Shape shape = graph.shape(x);
    shape.back() /= 2;
    Shape pairs = shape;
    pairs.push_back(2);
    return build::reshape(graph, build::slice(graph, build::reshape(graph, x, pairs), 4, parity, 1), shape);
  }

  Value interleave(Value even, Value odd) {
    Shape shape = graph.shape(even);
    Shape column = shape;
    column.push_back(1);
    shape.back() *= 2;
    const std::vector halves{build::reshape(graph, even, column), build::reshape(graph, odd, column)};
    return build::reshape(graph, build::concat(graph, halves, 4), shape);
  }

  // As Wan spells it.
  Value rotate_by_halves(Value x, Value cosines, Value sines, Value other_x = kNoValue) {
    const DType dtype = graph.dtype(cosines);
    const Value even = cast(half(x, 0), dtype);
    const Value odd = cast(half(other_x == kNoValue ? x : other_x, 1), dtype);
    return interleave(cast(apply(Opcode::kSub, {mul(even, cosines), mul(odd, sines)}), kNarrow),
                      cast(add(mul(even, sines), mul(odd, cosines)), kNarrow));
  }

  // As Flux does.
  Value rotate_whole(Value x, int64_t negated_parity = 1, int64_t table_heads = 1) {
    const Shape table{1, graph.shape(x)[1], table_heads, graph.shape(x)[3]};
    const Value swapped = interleave(apply(Opcode::kNeg, {half(x, negated_parity)}), half(x, 1 - negated_parity));
    return cast(add(mul(cast(x, kWide), input(table)), mul(cast(swapped, kWide), input(table))), kNarrow);
  }

  Value rms_norm(Value x, int64_t axes = 1, bool centered = false) {
    const Shape shape = graph.shape(x);
    return build::layer_norm(graph, x, narrow({shape.end() - axes, shape.end()}), kNoValue, axes,
                             {.centered = centered});
  }

  Value product(Value x) { return build::linear(graph, x, narrow({8, 8}), narrow({8}), false); }

  Capabilities capabilities{.scales_linears = true, .has_kernel = [](const Op&, OperandTypes) { return true; }};
  Graph rewritten;
};

TEST_F(TransformerPasses, RotationByHalves) {
  const Shape table{1, 5, 1, 4};
  EXPECT_THAT(large_kernels(rotate_by_halves(narrow(kHeads), narrow(table), narrow(table))), ElementsAre("rotary"));
  EXPECT_THAT(large_kernels(rotate_by_halves(narrow(kHeads), input(table), input({2, 5, 1, 4}))),
              ElementsAre("rotary"));
  EXPECT_THAT(large_kernels(rotate_by_halves(narrow(kHeads), input(table), input(table), narrow(kHeads))),
              Not(Contains("rotary")));
}

TEST_F(TransformerPasses, RotationOfTheWhole) {
  EXPECT_THAT(large_kernels(rotate_whole(narrow(kHeads))), ElementsAre("rotary"));
  EXPECT_THAT(large_kernels(rotate_whole(narrow(kHeads), 0)), Not(Contains("rotary")));
  EXPECT_THAT(large_kernels(rotate_whole(narrow(kHeads), 1, 3)), Not(Contains("rotary")));
  capabilities = {};
  EXPECT_THAT(large_kernels(rotate_whole(narrow(kHeads))), Not(Contains("rotary")));
}

TEST_F(TransformerPasses, RotationsShareTheirTables) {
  const Value cosines = input({1, 5, 1, 4});
  const Value sines = input({1, 5, 1, 4});
  const Value once = rotate_by_halves(narrow(kHeads), cosines, sines);
  const size_t count = large_kernels(once, 1).size();
  EXPECT_EQ(large_kernels(rotate_by_halves(once, cosines, sines), 1).size(), count + 1);
}

TEST_F(TransformerPasses, RmsNormJoinsItsRotation) {
  EXPECT_THAT(large_kernels(rotate_whole(rms_norm(narrow(kHeads)))), ElementsAre("rotary"));
  EXPECT_THAT(large_kernels(rotate_whole(rms_norm(narrow(kHeads), 2))), ElementsAre("rotary"));
  EXPECT_THAT(large_kernels(rotate_whole(rms_norm(narrow(kHeads), 3))), ElementsAre("layer_norm", "rotary"));
  EXPECT_THAT(large_kernels(rotate_whole(rms_norm(narrow(kHeads), 1, true))), ElementsAre("layer_norm", "rotary"));
  const Value shared = rms_norm(narrow(kHeads));
  EXPECT_THAT(large_kernels(add(rotate_whole(shared), shared)), ElementsAre("layer_norm", "rotary", "elementwise"));
}

TEST_F(TransformerPasses, JoinedTokensAreRotatedApart) {
  const Value joined = build::concat(graph, {rms_norm(narrow({2, 4, 3, 8})), rms_norm(narrow(kHeads))}, 1);
  EXPECT_THAT(large_kernels(rotate_whole(joined), 2 * 4 * 3 * 8), ElementsAre("rotary", "rotary", "concat"));
}

TEST_F(TransformerPasses, Float32ModulationJoinsA16BitNorm) {
  const Value norm = build::layer_norm(graph, cast(narrow({1, 5, 8}), kWide), kNoValue, kNoValue, 1, {});
  const Value modulated = cast(add(mul(norm, input({1, 1, 8})), input({1, 1, 8})), kNarrow);
  EXPECT_THAT(large_kernels(modulated), ElementsAre("layer_norm"));
  capabilities = {};
  EXPECT_THAT(large_kernels(modulated), ElementsAre("elementwise", "layer_norm", "elementwise"));
}

TEST_F(TransformerPasses, GateOfOneRowJoinsItsProduct) {
  const Value x = narrow({2, 5, 8});
  const Value gated = add(x, mul(narrow({1, 1, 8}), product(x)));
  EXPECT_THAT(large_kernels(gated), ElementsAre("linear"));
  EXPECT_THAT(large_kernels(cast(add(cast(x, kWide), mul(cast(product(x), kWide), input({8}))), kNarrow)),
              ElementsAre("linear"));
  EXPECT_THAT(large_kernels(add(x, mul(narrow({2, 1, 8}), product(x)))), ElementsAre("linear", "elementwise"));
  const Value shared = product(x);
  EXPECT_THAT(large_kernels(add(shared, mul(narrow({8}), shared))), ElementsAre("linear", "elementwise"));
  capabilities.scales_linears = false;
  EXPECT_THAT(large_kernels(gated), ElementsAre("linear", "elementwise"));
}

TEST_F(TransformerPasses, Float32GateIsNotRoundedToFloat16) {
  const auto float16 = [&](const Shape& shape) {
    return add_input(random_normal({DType::kFloat16, shape}, inputs.size()));
  };
  const Value x = float16({5, 8});
  const Value y = build::linear(graph, x, float16({8, 8}), kNoValue, false);
  EXPECT_THAT(large_kernels(cast(add(cast(x, kWide), mul(cast(y, kWide), input({8}))), DType::kFloat16)),
              ElementsAre("linear", "elementwise"));
  EXPECT_THAT(large_kernels(add(x, mul(y, float16({8})))), ElementsAre("linear"));
}

TEST(AllowFp8, MarksOnlyLarge16BitWorkAndThePassesKeepIt) {
  const auto marked = [](DType dtype, int64_t tokens, int64_t keys) {
    Graph graph;
    const auto input = [&](const Shape& shape) { return graph.add_input(Layout::row_major({dtype, shape})); };
    const Value x = input({tokens, 2048});
    const auto heads = [&] {
      return build::reshape(graph, build::linear(graph, x, input({2048, 2048}), kNoValue, false), {1, tokens, 16, 128});
    };
    const Value query = heads();
    const Value key = build::slice(graph, heads(), 1, 0, keys);
    graph.add_output(graph.add(Attention{}, {query, key, key, kNoValue}));
    const Graph rewritten = run_passes(allow_fp8(graph), {.max_grouped_linears = 2});
    std::vector<std::string_view> names;
    for (Value value = 0; value < rewritten.size(); ++value) {
      std::visit(
          [&](const auto& op) {
            if constexpr (requires { op.allow_fp8; }) {
              if (op.allow_fp8) names.push_back(op.kName);
            }
          },
          rewritten[value].op);
    }
    return names;
  };
  EXPECT_THAT(marked(kNarrow, 4096, 4096), ElementsAre("grouped_linear", "attention"));
  EXPECT_THAT(marked(kNarrow, 4096, 77), ElementsAre("grouped_linear"));
  EXPECT_THAT(marked(kNarrow, 512, 512), ElementsAre());
  EXPECT_THAT(marked(kWide, 4096, 4096), ElementsAre());
}

}  // namespace
}  // namespace headrace::testing

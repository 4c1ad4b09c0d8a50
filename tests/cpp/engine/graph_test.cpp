#include "core/error.h"
#include "engine/sketch.h"

namespace headrace::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Graph, BadOperandsAreNamedAndLeaveTheGraphAsItWas) {
  Sketch sketch;
  const std::vector<Value> operands{sketch.input({4, 8}), sketch.weight({3, 9}), kNoValue, kNoValue};
  EXPECT_THAT([&] { sketch.graph.add(Linear{}, operands); },
              ThrowsMessage<ShapeError>(AllOf(HasSubstr("linear"), HasSubstr("[3, 9]"), HasSubstr("[3, 8]"))));
  EXPECT_THROW(build::slice(sketch.graph, operands[0], 1, 4, 0), ShapeError);
  EXPECT_THROW(build::permute(sketch.graph, operands[0], {0, 0}), ShapeError);
  EXPECT_EQ(sketch.graph.size(), 2);
}

TEST(Graph, ViewsThatCancelAreTheirOperand) {
  Sketch sketch;
  Graph& graph = sketch.graph;
  const Value x = sketch.input({2, 3, 4});
  EXPECT_EQ(build::move_axis(graph, build::move_axis(graph, x, 0, 2), 2, 0), x);
  EXPECT_EQ(build::reshape(graph, build::reshape(graph, x, {6, 4}), {2, 3, 4}), x);
}

TEST(Graph, KeyTellsSizesAttributesAndOutputsApart) {
  const auto key = [](int64_t rows, float epsilon, const Strides& strides) {
    Sketch sketch;
    const Value x = sketch.input({rows, 4});
    sketch.graph.add_output(sketch.graph.add(LayerNorm{.epsilon = epsilon}, {x, kNoValue, kNoValue}), strides);
    return sketch.graph.key();
  };
  EXPECT_EQ(key(4, 1, {4, 1}), key(4, 1, {4, 1}));
  EXPECT_NE(key(4, 1, {4, 1}), key(5, 1, {4, 1}));
  EXPECT_NE(key(4, 1, {4, 1}), key(4, 2, {4, 1}));
  EXPECT_NE(key(4, 1, {4, 1}), key(4, 1, {1, 4}));
}

TEST(Graph, PrintsANodeOnEachLine) {
  Sketch sketch;
  sketch.graph.add_output(build::slice(sketch.graph, sketch.graph.add(Iota{.length = 5}), 0, 1, 2));
  EXPECT_EQ(to_string(sketch.graph), "%0: int64[5] = iota {5}\n%1: int64[2] = slice {0 1 2 1} %0\noutput %1\n");
}

}  // namespace
}  // namespace headrace::testing

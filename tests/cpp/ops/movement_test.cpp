#include "core/error.h"
#include "support/op_test.h"

namespace headrace::testing {
namespace {

using ::testing::Each;
using ::testing::StartsWith;

class MovementTest : public OpTest {
 protected:
  HostTensor any(const Shape& shape) { return uniform(dtype(), shape, -1, dtype() == DType::kBool ? 1 : 1000); }
};
HEADRACE_TEST_ON(MovementTest, {"cpu", "cuda", "vulkan"}, {kAllDTypes.begin(), kAllDTypes.end()});

TEST_P(MovementTest, Copy) {
  for (const Shape& shape : {Shape{}, {1}, {4099}, {3, 5, 64}, {7, 9, 11}}) check_kernel(Copy{}, {any(shape)}, kExact);
}

TEST_P(MovementTest, CopyBetweenChannelOrders) {
  for (const Shape& shape : {Shape{2, 64, 8, 16}, {2, 4, 33, 31}, {1, 3, 40, 50}, {3, 70, 5, 13}}) {
    check_kernel(Copy{}, {any(shape)}, kExact, Axes{0, 2, 3, 1});
    check_kernel(Copy{}, {in_order(any(shape), {0, 2, 3, 1})}, kExact);
  }
}

TEST_P(MovementTest, CopyOfTheHighestRank) {
  check_kernel(Copy{}, {in_order(any({2, 3, 2, 3, 2, 3, 2, 5}), {7, 5, 3, 1, 6, 4, 2, 0})}, kExact);
}

TEST_P(MovementTest, CopyOfABroadcast) {
  for (const Shape& shape : {Shape{}, {48}, {5, 1}, {3, 1, 48}}) {
    check_kernel(Copy{}, {broadcast(any(shape), {3, 5, 48})}, kExact);
  }
}

TEST_P(MovementTest, Gather) {
  for (const int64_t width : {1, 13, 768}) {
    check(Gather{}, {as_weight(any({50, width})), uniform(DType::kInt64, {77}, 0, 50)}, kExact);
  }
}

TEST_P(MovementTest, ViewsAndConcatenationsNeedOnlyCopies) {
  GraphCase test;
  Graph& graph = test.graph;
  const Value x = test.add_input(any({4, 6, 10}));
  const Value odd = graph.add(Slice{.axis = 2, .start = 1, .length = 4, .step = 2}, {x});
  const Value turned = graph.add(Permute{.order = {2, 1, 0}}, {odd});
  const Value wide = graph.add(Broadcast{.shape = {4, 3, 4}}, {test.add_input(any({3, 1}))});
  graph.add_output(graph.add(Reshape{.shape = {12, 12}}, {graph.add(Concat{.axis = 1}, {turned, wide})}));
  EXPECT_THAT(check_graph(test, kExact), Each(StartsWith("copy")));
}

class IndexTest : public OpTest {};
HEADRACE_TEST_EVERY_BACKEND(IndexTest);

TEST_P(IndexTest, Iota) {
  for (const int64_t length : {1, 77, 70'001}) check(Iota{.length = length}, {});
}

TEST_P(IndexTest, GatherRejectsAnIndexOutsideItsTableAndThenWorks) {
  const HostTensor table = normal({10, 16});
  const HostTensor indices = uniform(DType::kInt64, {40}, 0, 10);
  for (const double bad : {10.0, -1.0, 0x1p32, -0x1p62}) {
    const GraphCase test = single_op_case(Gather{}, {table, with_element(indices, 33, bad)});
    EXPECT_THAT([&] { run_graph(device(), test); },
                ::testing::ThrowsMessage<IndexError>(::testing::HasSubstr(std::to_string(static_cast<int64_t>(bad)))));
    check(Gather{}, {table, indices}, kExact);
  }
}

}  // namespace
}  // namespace headrace::testing

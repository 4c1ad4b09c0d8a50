#include <algorithm>

#include "support/op_test.h"

namespace headrace::testing {
namespace {

using Kind = Reduce::Kind;
constexpr std::array kExactKinds{Kind::kMax, Kind::kMin, Kind::kArgMax};

class ReductionTest : public OpTest {
 protected:
  // Means are away from zero, so that no sum cancels.
  void check_every_kind(const Operand& x) {
    for (const Kind kind : {Kind::kSum, Kind::kMean}) check(Reduce{.kind = kind}, {x});
    for (const Kind kind : kExactKinds) check(Reduce{.kind = kind}, {x}, kExact);
  }
};
HEADRACE_TEST_EVERY_FLOAT(ReductionTest);

TEST_P(ReductionTest, Softmax) {
  for (const Shape& shape : {Shape{3, 1}, {5, 7}, {37, 77}, {9, 1024}, {3, 4099}, {2, 9000}, {20'000, 4}}) {
    check(Softmax{}, {normal(shape, 0, 3)});
  }
}

TEST_P(ReductionTest, SoftmaxOfLargeValues) { check(Softmax{}, {normal({4, 200}, 1000, 8)}); }

TEST_P(ReductionTest, SoftmaxOfInfinitiesAndNan) {
  for (const int64_t width : {40, 3000}) {
    HostTensor x = with_element(normal({4, width}), 3 * width + 1, kNan);
    // All of the first row, and all but the end of the second.
    std::fill_n(x.values.begin(), 2 * width - 3, -kInf);
    check(Softmax{}, {x});
  }
}

TEST_P(ReductionTest, ReduceRows) {
  for (const Shape& shape : {Shape{2, 3, 1}, {2, 5, 77}, {1, 1, 20'011}, {300, 7, 3}})
    check_every_kind(normal(shape, 1));
}

TEST_P(ReductionTest, ReduceAcrossRows) {
  check_every_kind(in_order(normal({2, 70, 49}, 1), {0, 2, 1}));
  check_every_kind(broadcast(normal({3, 1, 50}, 1), {3, 4, 50}));
}

TEST_P(ReductionTest, ReduceLetsNanWin) {
  check_every_kind(with_element(with_element(normal({1, 3, 500}, 1), 640, kNan), 900, kNan));
}

TEST_P(ReductionTest, ReduceOfInfinities) {
  const HostTensor x = make_tensor({dtype(), {1, 2, 2}}, {-kInf, -kInf, kInf, kInf});
  for (const Kind kind : kExactKinds) check(Reduce{.kind = kind}, {x}, kExact);
}

class IntegerReductionTest : public OpTest {};
HEADRACE_TEST_EVERY_BACKEND(IntegerReductionTest);

// Ties are common among these, and float32 could tell none of them apart.
TEST_P(IntegerReductionTest, IsExactAndFindsTheFirstMaximum) {
  const HostTensor x = uniform(DType::kInt64, {2, 3, 777}, 0x1p40, 0x1p40 + 20);
  for (const Kind kind : {Kind::kSum, Kind::kMax, Kind::kMin, Kind::kArgMax}) check(Reduce{.kind = kind}, {x});
}

}  // namespace
}  // namespace headrace::testing

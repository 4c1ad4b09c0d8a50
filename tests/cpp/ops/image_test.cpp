#include "support/op_test.h"

namespace headrace::testing {
namespace {

class ImageTest : public OpTest {
 protected:
  void check_resize(const Shape& x, Size2d size) {
    const auto step = [&](size_t axis) { return static_cast<float>(x[1 + axis]) / static_cast<float>(size[axis]); };
    check(ResizeNearest{.size = size, .step = {step(0), step(1)}}, {normal(x)}, kExact);
  }

  void check_pools(Pool2d op, const HostTensor& x) {
    op.kind = Pool2d::Kind::kMax;
    check(op, {x}, kExact);
    op.kind = Pool2d::Kind::kMean;
    check(op, {x});
  }
};
HEADRACE_TEST_EVERY_FLOAT(ImageTest);

TEST_P(ImageTest, ResizeNearest) {
  check_resize({2, 8, 9, 64}, {16, 18});
  check_resize({2, 9, 13, 40}, {17, 25});
  check_resize({1, 30, 41, 3}, {7, 100});
  check_resize({3, 1, 1, 1}, {5, 4});
}

TEST_P(ImageTest, ResizeNearestStopsAtTheLastPixel) {
  check(ResizeNearest{.size = {9, 9}, .step = {0.7F, 2}}, {normal({2, 4, 5, 8})}, kExact);
}

TEST_P(ImageTest, Pools) {
  // All negative, so that a maximum that counted the padding would show.
  check_pools({.window = {3, 3}, .stride = {2, 2}, .pad = {1, 1}}, normal({2, 13, 14, 64}, -8));
  check_pools({.window = {2, 2}, .stride = {2, 2}}, normal({1, 9, 8, 5}));
  check_pools({.window = {7, 7}}, normal({2, 7, 7, 136}));
  check_pools({.window = {1, 4}, .stride = {3, 1}, .pad = {0, 2}}, normal({2, 7, 6, 8}));
}

TEST_P(ImageTest, PoolsPassNanOn) {
  check_pools({.window = {3, 3}, .pad = {1, 1}}, with_element(normal({1, 6, 6, 8}), 115, kNan));
}

}  // namespace
}  // namespace headrace::testing

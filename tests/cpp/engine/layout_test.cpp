#include "core/layout.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "support/host_tensor.h"

namespace headrace::testing {
namespace {

using ::testing::ElementsAre;

// The strides that give these offsets in row-major order of `shape`, if the offsets are that regular.
bool is_strided(const std::vector<int64_t>& offsets, const Shape& shape) {
  Strides strides = row_major_strides(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) strides[axis] = shape[axis] == 1 ? 0 : offsets[strides[axis]];
  return element_offsets(shape, strides) == offsets;
}

TEST(Layout, ReshapeFindsStridesExactlyWhereSomeExist) {
  const Shape shape{2, 3, 1, 4};
  const std::vector<Shape> new_shapes{{24}, {6, 4}, {2, 12}, {3, 8}, {4, 6}, {2, 3, 2, 2}, {1, 2, 1, 12, 1}, {3, 2, 4}};
  std::vector<Strides> layouts{{0, 4, 9, 1}, {0, 0, 0, 1}, {24, 8, 1, 2}, {30, 10, 7, 1}};
  Axes order = identity_axes(shape.size());
  do {
    layouts.push_back(dense_strides(shape, order));
  } while (std::ranges::next_permutation(order).found);
  for (const Strides& strides : layouts) {
    const std::vector<int64_t> offsets = element_offsets(shape, strides);
    for (const Shape& new_shape : new_shapes) {
      const std::optional<Strides> found = reshape_strides(shape, strides, new_shape);
      ASSERT_EQ(found.has_value(), is_strided(offsets, new_shape)) << to_string(strides) << to_string(new_shape);
      EXPECT_EQ(found ? element_offsets(new_shape, *found) : offsets, offsets);
    }
  }
}

TEST(Layout, MemoryOrderLeavesUnitAndBroadcastAxesInPlace) {
  EXPECT_THAT(memory_order({1, 8, 4, 4}, {1, 1, 32, 8}), ElementsAre(0, 2, 3, 1));
  EXPECT_THAT(memory_order({2, 8, 4}, {1, 0, 2}), ElementsAre(2, 1, 0));
}

TEST(Layout, CoalesceMergesOnlyAxesThatAllLayoutsAllow) {
  const std::array layouts{Layout{DType::kFloat16, {2, 8, 3, 5}, {120, 1, 40, 8}},
                           Layout{DType::kFloat32, {2, 8, 3, 5}, {8, 1, 0, 0}}};
  const std::vector<Layout> merged = coalesce(layouts);
  EXPECT_THAT(merged[0].shape, ElementsAre(2, 15, 8));
  EXPECT_THAT(merged[1].strides, ElementsAre(8, 0, 1));
}

}  // namespace
}  // namespace headrace::testing

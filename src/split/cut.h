// A strip of a tensor: a range along one axis, and all of the others.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace headrace::split {

// The axis is seen as `repeats` equal runs, and [begin, end) is taken from each. That is how some lines of every image
// in a batch are named once the images have been flattened into the rows of a matrix.
struct Cut {
  static constexpr int64_t kWhole = -1;
  int64_t axis = kWhole, repeats = 1, begin = 0, end = 0;

  bool is_whole() const { return axis == kWhole; }
  int64_t length() const { return end - begin; }
  bool is_parallel_to(const Cut& other) const { return axis == other.axis && repeats == other.repeats; }
  Cut on_axis(int64_t other_axis) const { return {other_axis, repeats, begin, end}; }
  Shape shape_in(Shape whole) const;
  bool operator==(const Cut&) const = default;
};

// The smallest cut that holds both.
Cut hull(const Cut& a, const Cut& b);
// The smallest cut of `to` that holds the cut of `from`, where `to` is a reshape of `from`.
Cut reshaped(const Cut& cut, const Shape& from, const Shape& to);

// Views of `part`, which is the cut `have` of a tensor, that show the cut `wanted`. That lies within `have`.
Value take(Graph& graph, Value part, const Cut& have, const Cut& wanted);
// The tensor that consecutive cuts like `cut` make up.
Value join(Graph& graph, std::vector<Value> parts, const Cut& cut);

}  // namespace headrace::split

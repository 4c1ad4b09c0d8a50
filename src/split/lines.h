// The direction in which each value is best cut, so that the strips of one op feed those of the next.
#pragma once

#include "split/cut.h"

namespace headrace::split {

// A value seen as `count` lines: those of an image, however it has been reshaped since, or the rows of a matrix.
struct Lines {
  Cut all;  // Over the whole of the axis.
  int64_t count = 1;
  // An image op or attention upstream set this direction. Otherwise any other may do as well.
  bool firm = false;

  // At most that many, of one size but for the last.
  std::vector<Cut> strips(int64_t most) const;
};

Lines lines_along(const Shape& shape, int64_t axis);
// For each value.
std::vector<Lines> find_lines(const Graph& graph);

}  // namespace headrace::split

// A group norm over an image that exists only in strips, made of elementwise ops and sums, which every back end has.
#pragma once

#include "graph/graph.h"

namespace headrace::split {

class StripNorm {
 public:
  StripNorm(Graph& graph, const GroupNorm& op) : graph_(&graph), op_(op) {}

  // Takes in one strip, [batch, positions, channels]. Together the strips cover the image once.
  void measure(Value x);
  // Merges the strips' moments into float32 [batch, 1, channels] scales and shifts. Either operand may be kNoValue.
  std::array<Value, 2> finish(Value weight, Value bias) const;

 private:
  Graph* graph_;
  GroupNorm op_;
  // For each strip, [batch, 1, channels]: sums, and sums of squared differences from the strip's own means, which lose
  // nothing when a mean is far larger than the deviation.
  std::vector<Value> sums_, squares_;
  std::vector<int64_t> positions_;
};

// activation(x * scale + shift), all of one shape.
Value normalise(Graph& graph, Value x, Value scale, Value shift, Activation activation);

}  // namespace headrace::split

// Trades time for memory: the backward pass computes again some of the forward values that it reads.
#pragma once

#include "gradients/differentiate.h"

namespace headrace::gradients {

// Keeping a smaller value costs less than a launch to make it again.
constexpr int64_t kLeastRecomputedWeightBytes = 128 << 10;

// Whatever is chosen, large casts of weights are never kept, nor activations that a reader can work out as it loads.
struct Recomputation {
  bool cheap_ops = false;  // Norms, elementwise ops and resizes whose operands are kept anyway.
  // The forward pass is cut into about this many stretches, and all but the last keep only what later ones read.
  int64_t stretches = 1;
};

// The nodes that are computed again are twins of forward ones, so merge_twins must not run on the result.
Graph with_recomputation(const TrainingGraph& training, const Recomputation& recomputation);

}  // namespace headrace::gradients

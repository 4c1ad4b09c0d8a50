// Extends a forward graph by its backward pass.
#pragma once

#include <span>

#include "graph/graph.h"

namespace headrace::gradients {

// The gradient of a forward output, which the caller hands in, with that output's strides.
struct Seed {
  int64_t output = 0;
  int32_t phase = 1;  // It must be there before this phase.
};

// What a gradient that the graph gives is the gradient of.
struct Target {
  // A forward output that other outputs were computed from. The caller adds what else it has for that output and hands
  // the sum back as a seed of the next phase, so that its hooks see the whole gradient.
  bool is_output = false;
  int64_t index = 0;
  Value value = kNoValue;
};

// The graph's inputs are the forward ones and then the seeds; its outputs, the forward ones and then the targets.
struct TrainingGraph {
  Graph graph;
  Value forward_size = 0;  // The forward nodes come first.
  std::vector<Seed> seeds;
  std::vector<Target> targets;
};

// `sources` are the indices of the inputs that want a gradient. A phase ends once its gradients take `bucket_bytes`.
TrainingGraph differentiate(Graph forward, std::span<const int64_t> sources, int64_t bucket_bytes);

}  // namespace headrace::gradients

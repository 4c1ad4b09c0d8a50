// Exact splitting: rewrites a graph so that its large values exist only a strip at a time. docs/splitting.md says how.
#pragma once

#include <functional>

#include "plan/plan.h"

namespace headrace {

struct SplitGraph {
  Graph graph;
  int64_t split_ops = 0;  // Of the original graph.
};

// Where the values that stages hand on will be kept.
enum class Stored : uint8_t { kOnDevice, kOnHost };

// The working memory of a graph's plan, scratch included.
using MeasureArena = std::function<int64_t(const Graph&)>;

// The quickest split found whose plan fits the limit, for a graph that the passes have rewritten and that as it is has
// the plan `whole` and needs `whole_bytes`. If none fits, the smallest, which any limit that it fits will also find.
SplitGraph split_to_fit(const Graph& graph, const Plan& whole, int64_t whole_bytes, int64_t limit_bytes,
                        const MeasureArena& measure, Stored stored = Stored::kOnDevice);

}  // namespace headrace

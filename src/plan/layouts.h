// Gives every value a layout, and makes the copies that strides cannot replace into nodes.
#pragma once

#include <algorithm>

#include "plan/plan.h"

namespace headrace {

// Where a value lies: in the memory of `owner`, which is a given value or a kernel's result.
struct Site {
  Value owner = kNoValue;
  int64_t offset_bytes = 0;
  Layout layout;
};

// Its nodes are in the order of execution. Each output is a Copy of its own, with the strides that the caller wants.
struct LaidOutGraph {
  Graph graph;
  std::vector<Site> sites;
  std::vector<Value> asked_copies;  // Those that the front end made, in rising order.
  std::vector<Value> phase_ends;

  auto phase_of(Value value) const { return std::ranges::upper_bound(phase_ends, value) - phase_ends.begin(); }
  bool keeps_own_buffer(Value value) const { return std::ranges::binary_search(asked_copies, value); }
};

// Inputs that move between calls and have at most `staged_bytes` are copied into the arena as their phase starts, so
// that a recording of the later steps holds none of their addresses.
LaidOutGraph lay_out(const Graph& graph, int64_t staged_bytes);

// The site of a view of `source`, or nothing for a reshape that no strides can express.
std::optional<Site> view_site(const Op& view, const Site& source);

}  // namespace headrace

// The layout in which each value's readers would like it, for the copies that the planner has to make anyway.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace headrace {

// For each value, dense strides with which some kernel that needs rows could read it, through any views, with no
// further copy. Empty where no reader minds.
std::vector<std::optional<Strides>> wished_strides(const Graph& graph);

}  // namespace headrace

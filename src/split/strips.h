// Writes out the graph that computes a graph's results stage by stage and strip by strip.
#pragma once

#include "split/split.h"
#include "split/stages.h"

namespace headrace::split {

SplitGraph write_strips(const Graph& graph, const Survey& survey, std::span<const Stage> stages);

}  // namespace headrace::split

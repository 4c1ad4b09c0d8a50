// The named rewrites, in the order in which they run.
#pragma once

#include <span>

#include "ops/capabilities.h"
#include "passes/rewriter.h"

namespace headrace {

// Runs every pass but those named in `skipped`. Only lower_pad is needed for the result to be planned.
Graph run_passes(Graph graph, const Capabilities& capabilities, std::span<const std::string_view> skipped = {});

// Only those whose results have gradient rules.
Graph run_passes_before_differentiating(Graph graph);
// All but merge_twins, which would undo recomputation, and a few that only training gains from.
Graph run_passes_after_differentiating(Graph graph, const Capabilities& capabilities);

}  // namespace headrace

// The named rewrites, in the order in which they run.
#pragma once

#include <span>

#include "passes/rewriter.h"
#include "runtime/backend.h"

namespace headrace {

// Runs every pass but those named in `skipped`. Only lower_pad is needed for the result to be planned.
Graph run_passes(Graph graph, const Capabilities& capabilities, std::span<const std::string_view> skipped = {});

}  // namespace headrace

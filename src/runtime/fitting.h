// Decides how a graph gives way to a budget: not at all, by splitting ops, by streaming weights as well, or at last by
// keeping activations on the host.
#pragma once

#include "runtime/budget.h"
#include "runtime/executable.h"

namespace headrace {

// For a run on inputs like these. If nothing fits, throws OutOfMemoryError with the least that would do.
std::unique_ptr<Executable> fit_to_budget(const std::shared_ptr<Tenant>& tenant, const Graph& graph,
                                          std::span<const void* const> inputs);
// Throws what that, or the first run of its result, would throw for want of memory. Runs and moves nothing.
void require_fit(const std::shared_ptr<Tenant>& tenant, const Graph& graph, std::span<const void* const> inputs);

}  // namespace headrace

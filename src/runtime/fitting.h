// Decides how a graph gives way to a budget: not at all, by splitting ops, or by streaming weights as well.
#pragma once

#include "runtime/budget.h"
#include "runtime/executable.h"

namespace headrace {

// Never throws for the budget: if nothing fits, a run is refused, with the least that would do.
std::unique_ptr<Executable> fit_to_budget(const std::shared_ptr<Tenant>& tenant, const Graph& graph);

}  // namespace headrace

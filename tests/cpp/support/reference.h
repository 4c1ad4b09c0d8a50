// What a graph means, worked out in float64 by the plainest code, with no pass, plan or back end.
#pragma once

#include <span>

#include "graph/graph.h"
#include "runtime/executable.h"
#include "support/host_tensor.h"

namespace headrace::testing {

// Null where an optional operand is left out.
using HostOperands = std::span<const HostTensor* const>;

// Float results are not rounded to their dtype; integers and bools are.
HostTensor evaluate(const Op& op, HostOperands operands);
// `inputs` by Input::index and `numbers` by Number::index. Returns the outputs.
std::vector<HostTensor> evaluate(const Graph& graph, const std::vector<HostTensor>& inputs,
                                 std::span<const Scalar> numbers = {});

}  // namespace headrace::testing

// Questions that several rewrites ask.
#pragma once

#include "graph/view_chain.h"
#include "ops/capabilities.h"
#include "passes/rewriter.h"

namespace headrace::rules {

// The opcode of a node that is one instruction on its operands, in order, with no change of dtype.
std::optional<Opcode> sole_opcode(const Graph& graph, Value value);
// The number that fills a float32 constant, or any view of one.
std::optional<float> constant_at(const Graph& graph, Value value);
// The operand of a node that only changes its dtype.
Value cast_source(const Graph& graph, Value value);
// `value`, before it was widened from `dtype`.
Value before_widening(Graph& graph, Value value, DType dtype);
// The one row that a broadcast repeats down the chain's source, which is a matrix.
Value repeated_row(Graph& graph, const ViewChain& chain, Value broadcast);
// As Capabilities::has_kernel.
bool has_kernel(const Graph& graph, const Op& op, const std::vector<Value>& operands, const Capabilities& capabilities);

// Nothing else reads the chain's source or its views, so the unfused result is not needed.
inline bool is_private(const Rewriter& rewriter, const ViewChain& chain, int32_t readers_of_value = 1) {
  int32_t readers = readers_of_value;
  for (const Value view : chain.views) {
    if (rewriter.uses(view) != readers) return false;
    readers = 1;
  }
  return rewriter.uses(chain.source) == readers;
}

}  // namespace headrace::rules

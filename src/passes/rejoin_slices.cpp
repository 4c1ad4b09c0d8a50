#include "passes/rules.h"

namespace headrace::rules {

// The concatenation of all the slices of x, in order -> x. Flux parts and joins its tokens between blocks.
Value rejoin_slices(Rewriter& rewriter, Value value) {
  const Graph& graph = rewriter.graph();
  const auto* concat = graph[value].as<Concat>();
  if (concat == nullptr) return kNoValue;
  Value whole = kNoValue;
  int64_t start = 0;
  for (const Value part : graph[value].operands) {
    const auto* slice = graph[part].as<Slice>();
    if (slice == nullptr || slice->axis != concat->axis || slice->start != start || slice->step != 1) return kNoValue;
    if (start > 0 && graph[part].operands[0] != whole) return kNoValue;
    whole = graph[part].operands[0];
    start += slice->length;
  }
  return graph.type(whole) == graph.type(value) ? whole : kNoValue;
}

}  // namespace headrace::rules

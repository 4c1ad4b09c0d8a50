// Questions that several rewrites ask.
#pragma once

#include "graph/view_chain.h"
#include "passes/rewriter.h"

namespace headrace::rules {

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

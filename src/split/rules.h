// Each op's split rule: what it must read to compute one strip of its result.
#pragma once

#include "split/cut.h"

namespace headrace::split {

struct Read {
  Value value = kNoValue;
  Cut cut;
};

// The op that, on these strips of a node's operands, gives the strip `computed` of its result.
struct Piece {
  Op op;
  std::vector<Read> reads;
  // Holds the strip that was wanted. Only that much of it is sure to be right.
  Cut computed;
};

// An op that cannot be cut as wanted is computed whole. A group norm is cut as if its statistics were given.
Piece piece_of(const Graph& graph, Value value, const Cut& wanted);

}  // namespace headrace::split

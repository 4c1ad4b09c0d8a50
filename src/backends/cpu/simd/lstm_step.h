// What follows the product in a step of an LSTM, in float32.
#pragma once

#include "backends/cpu/matrix.h"

namespace headrace::cpu {

// What the three sources give one gate. The bias may be null.
struct GateTerms {
  Source input, recurrent, bias;
};

struct LstmGates {
  GateTerms input, forget, cell, output;
};

// Updates the first `size` of each state, and leaves their padding alone.
void update_states(const LstmGates& gates, int64_t size, float* hidden, float* cell);

}  // namespace headrace::cpu

// Softmax of a whole row, and of attention's scores as they arrive block by block.
#pragma once

#include "backends/cpu/matrix.h"

namespace headrace::cpu {

// `buffer` has room for padded(width) floats. The result may lie on x.
void softmax_row(Source x, Target result, int64_t width, float* buffer);

// Attention's state for up to kPanelColumns queries. Each is a column, so that no step reduces across a vector.
struct RunningSoftmax {
  int64_t queries = 1, head_size = 1;
  float* maxima = nullptr;  // The largest score so far; starts at -inf.
  float* totals = nullptr;  // The sum of exp(score - maximum) so far; starts at zero.
  float* output = nullptr;  // [head_size, kPanelColumns]: the values so far, with those weights; starts at zero.
};

// Turns scores [keys, kPanelColumns] into their weights, and rescales the state to the new maxima.
void weigh_scores(const RunningSoftmax& state, float* scores, int64_t keys);
// Divides the output by the totals. A query that attended to nothing keeps its zeros.
void divide_by_totals(const RunningSoftmax& state);

}  // namespace headrace::cpu

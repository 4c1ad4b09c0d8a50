// Flash attention on matrix units that also have float16 sums.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "attention_on_matrices.glsl"

void store_weights(SUMS weights, uint start) { coopMatStore(NARROW_SUMS(weights), tile, start, kWeightStride, BY_ROWS); }

// Reduce, on floats.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS(uint64_t result; uint64_t x; uint type; uint kind; uint rows; uint inner; uint width; uvec3 x_strides;
          uvec2 result_strides;);

#define VALUE float
float load_value(uint index) { return load(type, x, index); }
void store_value(uint index, float value) { store(type, result, index, value); }

#include "reduce.glsl"

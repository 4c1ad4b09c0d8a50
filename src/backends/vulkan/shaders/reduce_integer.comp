// Reduce, on int64.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS(uint64_t result; uint64_t x; uint type; uint kind; uint rows; uint inner; uint width; uvec3 x_strides;
          uvec2 result_strides;);

#define VALUE int64_t
int64_t load_value(uint index) { return int64_t(pack64(AT64(x, index))); }
void store_value(uint index, int64_t value) { AT64(result, index) = unpack32(uint64_t(value)); }

#include "reduce.glsl"

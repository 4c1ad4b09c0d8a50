// Running sums, in order, one line a thread. A wide sum is a pair of floats, which holds 48 bits on any device.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(constant_id = 2) const bool kIntegers = false;
layout(constant_id = 3) const bool kWide = false;

ARGUMENTS(uint64_t result; uint64_t x; uvec3 shape; uvec3 x_strides; uvec3 result_strides;);

// Knuth's two-sum.
vec2 add_exactly(float a, float b) {
  precise const float sum = a + b, from_b = sum - a, error = (a - (sum - from_b)) + (b - from_b);
  return vec2(sum, isinf(sum) ? 0 : error);
}

void main() {
  uint outer = ITEM;
  const uint inner = take(outer, shape.z);
  if (outer >= shape.x) return;
  const uint from = outer * x_strides.x + inner * x_strides.z, to = outer * result_strides.x + inner * result_strides.z;
  precise vec2 sum = vec2(0);
  uint64_t whole = 0;
  for (uint first = 0; first < shape.y; first += 8) {
    uvec2 terms[8];
    UNROLL for (uint i = 0; i < 8; ++i) {
      const uint index = from + min(first + i, shape.y - 1) * x_strides.y;
      terms[i] = kIntegers ? AT64(x, index) : uvec2(AT32(x, index), 0);
    }
    UNROLL for (uint i = 0; i < 8; ++i) {
      if (first + i >= shape.y) continue;
      const uint index = to + (first + i) * result_strides.y;
      const vec2 step = add_exactly(sum.x, uintBitsToFloat(terms[i].x));
      sum = kWide ? add_exactly(step.x, step.y + sum.y) : step;
      whole += pack64(terms[i]);
      if (kIntegers) AT64(result, index) = unpack32(whole);
      else store(kFloat32, result, index, sum.x);
    }
  }
}

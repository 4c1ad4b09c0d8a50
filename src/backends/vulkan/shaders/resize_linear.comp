// Linear interpolation along the middle axis, one element a thread.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"

ARGUMENTS(uint64_t result; uint64_t x; uvec3 shape; uint x_length; uvec3 x_strides; uvec3 result_strides; float centre;
          float multiplier; float divisor;);

void main() {
  uint outer = ITEM;
  const uint inner = take(outer, shape.z), i = take(outer, shape.y);
  if (outer >= shape.x) return;
  precise const float stretched = (float(i) + centre) * multiplier;
  precise const float place = clamp(divide(stretched, divisor) - centre, 0.0, float(x_length - 1));
  const uint left = uint(place), line = outer * x_strides.x + inner * x_strides.z;
  const float a = load(kFloat32, x, line + left * x_strides.y), share = place - left;
  const float b = load(kFloat32, x, line + min(left + 1, x_length - 1) * x_strides.y);
  precise const float y = (1 - share) * a + share * b;
  store(kFloat32, result, outer * result_strides.x + i * result_strides.y + inner * result_strides.z, y);
}

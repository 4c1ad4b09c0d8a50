// Layer, RMS and unit-length norms with weight, bias and activation. The mean and then the variance around it are
// float32. The later reads of a row come from the cache: one read and one write.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"
#include "team.glsl"

layout(constant_id = 3) const uint kType = 0;
layout(constant_id = 4) const bool kAligned = false;
layout(constant_id = 5) const uint kActivation = 0;

ARGUMENTS(uint64_t result; uint64_t x; uint64_t weight; uint64_t bias; uint rows; uint width; uint x_stride;
          uint result_stride; float epsilon; uint centered; uint unit_length;);

vec4 around(float mean, uint column) {
  const vec4 values = load_run(kType, kAligned, x, TEAM * x_stride + column, width - column) - mean;
  return kAligned ? values : mix(vec4(0), values, is_within(width - column));
}

void main() {
  if (TEAM >= rows) return;
  float mean = 0;
  if (centered != 0) {
    for (uint i = 4 * MEMBER; i < width; i += 4 * TEAM_SIZE) mean += sum_of(around(0, i));
    mean = team_sum(mean) / width;
  }
  float sum = 0, squares = 0;
  for (uint i = 4 * MEMBER; i < width; i += 4 * TEAM_SIZE) {
    const vec4 values = around(mean, i);
    sum += sum_of(values);
    squares += dot(values, values);
  }
  // What the first sum lost to rounding.
  const float drift = centered != 0 ? team_sum(sum) / width : 0;
  squares = team_sum(squares);
  const float size = sqrt(squares), variance = relu(squares / width - drift * drift);
  const float factor = unit_length != 0 ? 1 / (size < epsilon ? epsilon : size) : inversesqrt(variance + epsilon);
  for (uint i = 4 * MEMBER; i < width; i += 4 * TEAM_SIZE) {
    vec4 y = (around(mean, i) - drift) * factor;
    if (weight != 0) y *= load_run(kType, kAligned, weight, i, width - i);
    if (bias != 0) y += load_run(kType, kAligned, bias, i, width - i);
    store_run(kType, kAligned, result, TEAM * result_stride + i, width - i, activate(kActivation, y));
  }
}

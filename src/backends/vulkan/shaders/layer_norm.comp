// Layer, RMS and unit-length norms with weight, bias and activation. The mean and then the variance around it are
// float32. Registers hold the start of a row, and the cache the rest: one read and one write.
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

const uint kHeldRuns = 10;
vec4 held[kHeldRuns];

vec4 load_values(uint column) { return load_run(kType, kAligned, x, TEAM * x_stride + column, width - column); }

vec4 around(float mean, vec4 values, uint column) {
  return kAligned ? values - mean : mix(vec4(0), values - mean, is_within(width - column));
}

// These run a statement for this thread's runs, with `i` as the first column of each.
#define EACH_HELD_RUN(statement) \
  UNROLL for (uint run = 0; run < kHeldRuns; ++run) { \
    const uint i = 4 * (MEMBER + run * TEAM_SIZE); \
    const vec4 values = held[run]; \
    if (i < width) statement; \
  }
#define EACH_OTHER_RUN(statement) \
  for (uint i = 4 * (MEMBER + kHeldRuns * TEAM_SIZE); i < width; i += 4 * TEAM_SIZE) { \
    const vec4 values = load_values(i); \
    statement; \
  }
#define EACH_RUN(statement) EACH_HELD_RUN(statement) EACH_OTHER_RUN(statement)

void put(vec4 y, uint column) { store_run(kType, kAligned, result, TEAM * result_stride + column, width - column, y); }

vec2 sum_and_squares(vec4 x) { return vec2(sum_of(x), dot(x, x)); }

vec4 weighted(vec4 y, uint column) {
  if (weight != 0) y *= load_run(kType, kAligned, weight, column, width - column);
  if (bias != 0) y += load_run(kType, kAligned, bias, column, width - column);
  return activate(kActivation, y);
}

void main() {
  if (TEAM >= rows) return;
  UNROLL for (uint run = 0; run < kHeldRuns; ++run) {
    const uint i = 4 * (MEMBER + run * TEAM_SIZE);
    held[run] = i < width ? load_values(i) : vec4(0);
  }
  float mean = 0;
  if (centered != 0) {
    EACH_RUN(mean += sum_of(values))
    mean = team_sum(mean) / width;
  }
  vec2 sums = vec2(0);
  EACH_RUN(sums += sum_and_squares(around(mean, values, i)))
  // What the first sum lost to rounding.
  const float drift = centered != 0 ? team_sum(sums.x) / width : 0;
  const float squares = team_sum(sums.y), size = sqrt(squares), variance = relu(squares / width - drift * drift);
  const float factor = unit_length != 0 ? 1 / (size < epsilon ? epsilon : size) : inversesqrt(variance + epsilon);
  // The weights are read before any store, which a compiler could not move them past.
  EACH_HELD_RUN(held[run] = weighted((around(mean, values, i) - drift) * factor, i))
  EACH_HELD_RUN(put(values, i))
  EACH_OTHER_RUN(put(weighted((around(mean, values, i) - drift) * factor, i), i))
}

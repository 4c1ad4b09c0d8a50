// Softmax of rows, in float32. The second and third reads of a row come from the cache: one read and one write.
// A result's row that is wider than x's is filled up with zeros.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "team.glsl"

layout(constant_id = 3) const uint kType = 0;
layout(constant_id = 4) const uint kResultType = 0;
layout(constant_id = 5) const bool kAligned = false;

ARGUMENTS(uint64_t result; uint64_t x; uint rows; uint width; uint result_width; uint x_stride;
          uint result_stride; float scale; float gain;);

vec4 scores(uint column) {
  if (column >= width) return vec4(-kInfinity);
  const vec4 values = scale * load_run(kType, kAligned, x, TEAM * x_stride + column, width - column);
  return kAligned ? values : mix(vec4(-kInfinity), values, is_within(width - column));
}

void main() {
  if (TEAM >= rows) return;
  float top = -kInfinity, sum = 0;
  for (uint i = 4 * MEMBER; i < width; i += 4 * TEAM_SIZE) top = max(top, max_of(scores(i)));
  top = team_max(top);
  for (uint i = 4 * MEMBER; i < width; i += 4 * TEAM_SIZE) sum += sum_of(exp(scores(i) - top));
  const float share = gain / team_sum(sum);
  for (uint i = 4 * MEMBER; i < result_width; i += 4 * TEAM_SIZE) {
    store_run(kResultType, kAligned, result, TEAM * result_stride + i, result_width - i, exp(scores(i) - top) * share);
  }
}

// Copies an operand to dense rows of whole vectors, scaled to float16 or after Conv1d's prologue. Memory-bound.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"
#include "team.glsl"
#include "source_rows.glsl"

layout(constant_id = 5) const uint kPackedType = 0;
layout(constant_id = 6) const bool kHasPrologue = false;
layout(constant_id = 7) const uint kRuns = 1;  // For each thread.

ARGUMENTS(uint64_t packed; uint64_t x; uint64_t peaks; uint64_t inverse; uint64_t factors; uint64_t frequency;
          uint64_t amplitude; uint peak_count;);
#include "scaling.glsl"

vec4 channel_values(uint64_t tensor, uint start, Place at) {
  return load_run(kFloat32, false, tensor, start + at.column, width - at.column);
}

vec4 apply_prologue(vec4 u, Place at) {
  if (at.column >= width) return u;
  if (factors != 0) {
    const uint start = at.row.x * factor_strides.x;
    precise const vec4 centred = u - channel_values(factors, start, at);
    u = centred * channel_values(factors, start + factor_strides.y, at) + channel_values(factors, start + 2 * factor_strides.y, at);
  }
  if (frequency != 0) {
    const vec4 angles = channel_values(frequency, 0, at) * u, sines = EACH4(sine, angles);
    u += channel_values(amplitude, 0, at) * sines * sines;
  }
  return mix(u, u * negative_slope, lessThan(u, vec4(0)));
}

void main() {
  const uint first = GROUP * kRuns * kThreads + THREAD;
  vec4 values[kRuns];
  UNROLL for (uint i = 0; i < kRuns; ++i) values[i] = load_source(x, find_place(min(first + i * kThreads, run_count - 1)));
  const float scale = find_scale(peaks, peak_count, inverse);
  UNROLL for (uint i = 0; i < kRuns; ++i) {
    const uint run = first + i * kThreads;
    if (run >= run_count) continue;
    store4(kPackedType, packed, 4 * run, kHasPrologue ? apply_prologue(values[i], find_place(run)) : values[i] * scale);
  }
}

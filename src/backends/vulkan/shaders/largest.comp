// Each workgroup's largest finite magnitude in its share of a tensor. One read.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "team.glsl"
#include "source_rows.glsl"

ARGUMENTS(uint64_t peaks; uint64_t x; uint group_count;);

void main() {
  float peak = 0;
  const uint rounds = (run_count - 1) / (8 * kThreads) + 1;
  for (uint round_index = GROUP; round_index < rounds; round_index += group_count) {
    UNROLL for (uint i = 0; i < 8; ++i) {
      const vec4 sizes = abs(load_source(x, find_place(min((8 * round_index + i) * kThreads + THREAD, run_count - 1))));
      peak = max(peak, max_of(mix(vec4(0), sizes, lessThan(sizes, vec4(kInfinity)))));
    }
  }
  peak = team_max(peak);
  if (THREAD == 0) store(kFloat32, peaks, GROUP, peak);
}

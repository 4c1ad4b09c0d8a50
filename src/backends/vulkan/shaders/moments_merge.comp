// Merges the moments of one group of one image, from its channels' chunks or from its strips.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "team.glsl"

layout(constant_id = 3) const uint kKind = 0;
const uint kChunksToMoments = 0, kChunksToFactors = 1, kStripsToMoments = 2;

ARGUMENTS(uint64_t result; uint64_t parts; uint64_t gain; uint64_t shift; uint positions; uint channels; uint groups;
          uint chunks; uint chunk_positions; uvec3 strip_strides; uvec2 result_strides; uvec2 gain_strides;
          uvec2 shift_strides; float epsilon; float base_gain;);

// A count, a mean and a sum of squared deviations.
vec3 part(uint image, uint group, uint entry) {
  if (kKind == kStripsToMoments) {
    const uint index = image * strip_strides.x + entry * strip_strides.y + group * strip_strides.z;
    const vec3 moments = load_run(kFloat32, false, parts, index, 3).xyz;
    return vec3(moments.xy, moments.x * moments.z);
  }
  const uint channel = group * (channels / groups) + take(entry, channels / groups);
  return vec3(min(chunk_positions, positions - entry * chunk_positions),
              uintBitsToFloat(AT64(parts, (image * chunks + entry) * channels + channel)));
}

void main() {
  uint image = GROUP;
  const uint group = take(image, groups), entries = kKind == kStripsToMoments ? chunks : chunks * (channels / groups);
  // Sums of differences from one of the means lose nothing when the means are large.
  const float origin = part(image, group, 0).y;
  float count = 0, sum = 0, spread = 0;
  for (uint i = THREAD; i < entries; i += kThreads) {
    const vec3 moments = part(image, group, i);
    count += moments.x;
    sum += moments.x * (moments.y - origin);
  }
  count = team_sum(count);
  const float mean = origin + team_sum(sum) / count;
  for (uint i = THREAD; i < entries; i += kThreads) {
    const vec3 moments = part(image, group, i);
    spread += moments.z + moments.x * (moments.y - mean) * (moments.y - mean);
  }
  const float variance = team_sum(spread) / count;
  if (THREAD != 0) return;
  if (kKind != kChunksToFactors) {
    store_run(kFloat32, false, result, image * result_strides.x + group * result_strides.y, 3, vec4(count, mean, variance, 0));
    return;
  }
  const float style = gain == 0 ? 0 : load(kFloat32, gain, image * gain_strides.x + group * gain_strides.y);
  const float offset = shift == 0 ? 0 : load(kFloat32, shift, image * shift_strides.x + group * shift_strides.y);
  const vec3 factors = vec3(mean, (base_gain + style) * inversesqrt(variance + epsilon), offset);
  UNROLL for (uint i = 0; i < 3; ++i) store(kFloat32, result, image * result_strides.x + i * result_strides.y + group, factors[i]);
}

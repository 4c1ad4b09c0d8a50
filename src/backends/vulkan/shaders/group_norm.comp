// Applies a group norm's moments, weight, bias and activation. Memory-bound: one read and one write.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "channel_tile.glsl"
#include "math.glsl"

layout(constant_id = 4) const uint kActivation = 0;

ARGUMENTS(uint64_t result; uint64_t x; uint64_t weight; uint64_t bias; uint64_t moments; Tiles tiles;
          uvec2 result_strides; uint groups; float epsilon;);

void main() {
  const Share share = find_share(tiles, GROUP);
  if (share.first >= share.end) return;
  const uint left = tiles.channels - share.channel;
  vec4 mean, factor;
  UNROLL for (uint i = 0; i < 4; ++i) {
    const uint index = 3 * (share.image * groups + (share.channel + min(i, left - 1)) / (tiles.channels / groups));
    mean[i] = load(kFloat32, moments, index + 1);
    factor[i] = inversesqrt(load(kFloat32, moments, index + 2) + epsilon);
  }
  if (weight != 0) factor *= load_run(kType, kAligned, weight, share.channel, left);
  const vec4 offset = bias != 0 ? load_run(kType, kAligned, bias, share.channel, left) : vec4(0);
  for (uint first = share.first; first < share.end; first += 4 * share.step) {
    vec4 values[4];
    load_positions(tiles, share, x, first, values);
    UNROLL for (uint i = 0; i < 4; ++i) {
      const uint position = first + i * share.step;
      if (position >= share.end) continue;
      precise const vec4 centred = values[i] - mean;
      store_run(kType, kAligned, result, share.image * result_strides.x + position * result_strides.y + share.channel,
                left, activate(kActivation, centred * factor + offset));
    }
  }
}

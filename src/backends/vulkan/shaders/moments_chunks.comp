// Each channel's mean and sum of squared deviations in each chunk of positions, by Welford's update. One read of x.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "channel_tile.glsl"

ARGUMENTS(uint64_t parts; uint64_t x; Tiles tiles;);

shared vec4 means[kThreads], spreads[kThreads];
shared float counts[kThreads];

void main() {
  const Share share = find_share(tiles, GROUP);
  const uint thread = gl_LocalInvocationID.x;
  vec4 mean = vec4(0), spread = vec4(0);
  float count = 0;
  for (uint first = share.first; first < share.end; first += 4 * share.step) {
    vec4 values[4];
    load_positions(tiles, share, x, first, values);
    UNROLL for (uint i = 0; i < 4; ++i) {
      if (first + i * share.step >= share.end) continue;
      const vec4 change = values[i] - mean;
      mean = ++count == 1 ? values[i] : mean + change * (1 / count);
      spread += change * (values[i] - mean);
    }
  }
  for (uint apart = kThreads / 2; apart >= tiles.lanes_across; apart /= 2) {
    if (thread >= apart && thread < 2 * apart) {
      means[thread] = mean;
      spreads[thread] = spread;
      counts[thread] = count;
    }
    barrier();
    if (thread < apart && counts[thread + apart] > 0) {
      const float weight = counts[thread + apart] / (count + counts[thread + apart]);
      const vec4 change = means[thread + apart] - mean;
      mean += change * weight;
      spread += spreads[thread + apart] + change * change * (count * weight);
      count += counts[thread + apart];
    }
  }
  if (thread >= tiles.lanes_across) return;
  const uint index = (share.image * tiles.chunks + share.chunk) * tiles.channels + share.channel;
  UNROLL for (uint i = 0; i < 4; ++i) {
    if (share.channel + i < tiles.channels) AT64(parts, index + i) = floatBitsToUint(vec2(mean[i], spread[i]));
  }
}

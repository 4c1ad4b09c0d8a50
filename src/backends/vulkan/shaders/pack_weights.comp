// Copies a convolution's weight to [planes, out, taps, channels], which folds an upsampling or deals a transposed
// convolution's taps to its phases. Memory-bound: neighbouring threads take neighbouring taps, as PyTorch has them.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "team.glsl"

layout(constant_id = 3) const uint kType = 0;
layout(constant_id = 4) const uint kPackedType = 0;
layout(constant_id = 5) const uint kKind = 0;
const uint kPlain = 0, kFolded = 1, kPhased = 2;

ARGUMENTS(uint64_t packed; uint64_t weight; uint64_t peaks; uint64_t inverse; uint peak_count;);
#include "scaling.glsl"

TABLE {
  uint item_count, channels, packed_channels;
  Divisor taps, taps_x, runs, outputs;
  uvec4 strides;
  uint phases, weight_taps, weight_dilation;
};

// Of three taps on an upsampled axis, the first and last that fall on the pixel under one of a phase's two.
uvec2 folded_taps(uint phase, uint tap) { return phase == 0 ? uvec2(tap, 2 * tap) : uvec2(2 * tap, tap + 1); }

void main() {
  const float scale = find_scale(peaks, peak_count, inverse);
  uint plane = ITEM;
  if (plane >= item_count) return;
  const uint tap = take(plane, taps), channel = 8 * take(plane, runs), out_channel = take(plane, outputs);
  uint y = tap;
  const uint x = take(y, taps_x);
  uvec2 ys = uvec2(y), xs = uvec2(x);
  if (kKind == kFolded) {
    ys = folded_taps(plane / 2, y);
    xs = folded_taps(plane % 2, x);
  } else if (kKind == kPhased) {  // As Conv1dPhases::weight_tap.
    uint number = plane + (taps.value - 1 - tap) * phases;
    xs = take(number, weight_dilation) == 0 && number < weight_taps ? uvec2(number) : uvec2(1, 0);
  }
  vec4 values[2] = {vec4(0), vec4(0)};
  UNROLL for (uint term = 0; term < (kKind == kFolded ? 4 : 1); ++term) {
    if (ys.x + term / 2 > ys.y || xs.x + term % 2 > xs.y) continue;
    const uint start = out_channel * strides.x + (ys.x + term / 2) * strides.z + (xs.x + term % 2) * strides.w;
    UNROLL for (uint i = 0; i < 8; ++i) {
      const float value = load(kType, weight, start + min(channel + i, channels - 1) * strides.y);
      values[i / 4][i % 4] += channel + i < channels ? value * scale : 0;
    }
  }
  const uint index = ((plane * outputs.value + out_channel) * taps.value + tap) * packed_channels + channel;
  if (kPackedType != kFloat32 && packed_channels % 8 == 0) {
    AT128(packed, index / 8) = uvec4(narrow(kPackedType, values[0].xy), narrow(kPackedType, values[0].zw),
                                     narrow(kPackedType, values[1].xy), narrow(kPackedType, values[1].zw));
    return;
  }
  UNROLL for (uint i = 0; i < 2; ++i) {
    if (channel + 4 * i >= packed_channels) continue;
    store_run(kPackedType, packed_channels % 4 == 0, packed, index + 4 * i, packed_channels - channel - 4 * i, values[i]);
  }
}

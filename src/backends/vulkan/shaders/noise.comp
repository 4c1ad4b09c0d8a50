// The numbers of backends/noise.h, four a thread.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"

ARGUMENTS(uint64_t result; uint64_t seed; uint count; uvec2 stream; uint is_normal;);

vec2 box_muller(vec2 uniforms) {
  const float turn = 6.2831853 * uniforms.y;
  return sqrt(-2 * logarithm(1 - uniforms.x)) * vec2(cosine(turn), sine(turn));
}

void main() {
  if (ITEM > (count - 1) / 4) return;
  uvec2 key = AT64(seed, 0);
  uvec4 x = uvec4(ITEM, 0, stream);
  UNROLL for (uint i = 0; i < 10; ++i, key += uvec2(0x9E3779B9u, 0xBB67AE85u)) {
    uvec2 high, low;
    umulExtended(uvec2(0xD2511F53u, 0xCD9E8D57u), x.xz, high, low);
    x = uvec4(high.y ^ x.y ^ key.x, low.y, high.x ^ x.w ^ key.y, low.x);
  }
  vec4 numbers = vec4(x >> 8) * (1.0 / 16777216);
  if (is_normal != 0) numbers = vec4(box_muller(numbers.xy), box_muller(numbers.zw));
  store_run(kFloat32, false, result, 4 * ITEM, count - 4 * ITEM, numbers);
}

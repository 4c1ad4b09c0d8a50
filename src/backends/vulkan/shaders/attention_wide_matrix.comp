// Flash attention on matrix units whose sums are only float32, as on Intel Arc. The lanes narrow the weights.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "attention_on_matrices.glsl"

void store_weights(SUMS weights, uint start) {
  const uint strip = OWN + kRows * kWeightStride;
  coopMatStore(weights, tile, strip, kSumsStride, BY_ROWS);
  subgroup_sync();
  for (uint slot = LANE; slot < kM * kN / 8; slot += kLanes) {
    const uint row = slot / (kN / 8), vector = slot % (kN / 8), from = strip + row * kSumsStride + 2 * vector;
    const vec4 first = uintBitsToFloat(tile[from]), second = uintBitsToFloat(tile[from + 1]);
    tile[start + row * kWeightStride + vector] = uvec4(narrow(kFloat16, first.xy), narrow(kFloat16, first.zw),
                                                       narrow(kFloat16, second.xy), narrow(kFloat16, second.zw));
  }
  subgroup_sync();
}

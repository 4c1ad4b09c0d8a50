// Nearest-neighbour resizing and pooling of channels-last images, four channels a thread. Memory-bound.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(constant_id = 2) const uint kType = 0;
layout(constant_id = 3) const bool kAligned = false;
layout(constant_id = 4) const uint kKind = 0;
const uint kNearest = 0, kMax = 1, kMean = 2;

ARGUMENTS(uint64_t result; uint64_t x; uint count; uint runs; uvec4 shape; uvec2 x_size; uvec3 x_strides;
          uvec3 result_strides; uvec2 window; uvec2 stride; uvec2 pad; vec2 scale;);

vec4 pixel(uint image, uvec2 at, uint channel) {
  const uint index = image * x_strides.x + at.x * x_strides.y + at.y * x_strides.z + channel;
  return load_run(kType, kAligned, x, index, shape.w - channel);
}

void main() {
  uint image = ITEM;
  if (image >= count) return;
  const uint channel = 4 * take(image, runs), column = take(image, shape.z), row = take(image, shape.y);
  vec4 y = vec4(kKind == kMax ? -kInfinity : 0);
  if (kKind == kNearest) {
    y = pixel(image, min(uvec2(vec2(row, column) * scale), x_size - 1), channel);
  } else {
    for (uint i = 0; i < window.x * window.y; ++i) {
      const uvec2 at = uvec2(row, column) * stride + uvec2(i / window.y, i % window.y) - pad;
      if (any(greaterThanEqual(at, x_size))) continue;
      const vec4 value = pixel(image, at, channel);
      y = kKind == kMean ? y + value : mix(mix(y, value, greaterThan(value, y)), value, isnan(value));
    }
    if (kKind == kMean) y /= window.x * window.y;
  }
  const uint index = image * result_strides.x + row * result_strides.y + column * result_strides.z + channel;
  store_run(kType, kAligned, result, index, shape.w - channel, y);
}

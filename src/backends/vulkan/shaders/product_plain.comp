// Convolutions with several groups, four results a thread, straight from memory. Here indices count elements, and
// `channels` are those of one group.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "product.glsl"

void main() {
  uint plane_number = ITEM;
  const uint column = 4 * take(plane_number, (columns + 3) / 4), row = take(plane_number, rows);
  if (plane_number >= plane_count) return;
  const Pixel at = find_pixel(find_plane(plane_number), row), window = find_window(at);
  const uvec4 own = min(column + uvec4(0, 1, 2, 3), columns - 1), first_channels = own / (columns / groups) * channels;
  const uvec4 weights = at.plane.x * b_by_plane.x + at.plane.y * b_by_plane.y + own * b_stride;
  vec4 value = vec4(0);
  for (uint number = 0; number * channels < depth; ++number) {
    const Pixel tap = find_tap(number);
    if (any(greaterThanEqual(uvec2(window.y + tap.y, window.x + tap.x), a_size))) continue;
    const uint pixel = index_of(a_rows, window) + index_of(a_rows, tap);
    for (uint i = 0; i < channels; ++i) {
      UNROLL for (uint j = 0; j < 4; ++j) {
        value[j] += load(kType, a, pixel + first_channels[j] + i) * load(kType, b, weights[j] + number * channels + i);
      }
    }
  }
  finish(false, at, column, value, value);
}

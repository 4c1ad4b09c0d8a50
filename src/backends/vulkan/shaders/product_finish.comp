// Adds the sums of a product's splits in order, and runs its epilogue on tensors of any alignment. Memory-bound.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "product.glsl"

layout(constant_id = 7) const bool kAligned = false;

void main() {
  uint plane_number = ITEM;
  const uint column = 4 * take(plane_number, (result_columns() + 3) / 4), row = take(plane_number, rows);
  if (plane_number >= plane_count) return;
  vec4 value = vec4(0), gate = vec4(0);
  for (uint split = 0; split < splits; ++split) {
    const uint index = sums_index(split, plane_number, row) + column;
    value += load4(kFloat32, sums, index);
    if (kGated) gate += load_run(kFloat32, kAligned, sums, index + columns / 2, columns / 2 - column);
  }
  finish(kAligned, find_pixel(find_plane(plane_number), row), column, value, gate);
}

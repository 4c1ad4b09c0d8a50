// Products of a row or two, such as time embeddings. A subgroup makes four results: bound by reading the weight.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "product.glsl"

void main() {
  uint column = GROUP * (kThreads / kLanes) + gl_SubgroupID;
  const uint row = take(column, rows);
  column *= 4;
  if (column >= columns) return;
  vec4 value = vec4(0);
  for (uint first = LANE; first < depth; first += 4 * kLanes) {
    UNROLL for (uint turn = 0; turn < 4; ++turn) {
      const uint i = min(first + turn * kLanes, depth - 1);
      const vec4 x = load4(kType, a, 4 * (row * a_rows.by_x + i));
      vec4 terms;
      UNROLL for (uint j = 0; j < 4; ++j) terms[j] = dot(x, load4(kType, b, 4 * (min(column + j, columns - 1) * b_stride + i)));
      value += first + turn * kLanes < depth ? terms : vec4(0);
    }
  }
  value = subgroupAdd(value);
  if (LANE == 0) finish(false, find_pixel(uvec2(0), row), column, value, value);
}

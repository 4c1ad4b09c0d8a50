// int64 0, 1, 2, ...
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS(uint64_t result; uint count;);

void main() {
  if (ITEM < count) AT64(result, ITEM) = uvec2(ITEM, 0);
}

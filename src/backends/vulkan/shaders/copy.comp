// Copies a tensor between any strides, up to 16 bytes a thread. Memory-bound; the cache serves a transposition's reads.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "places.glsl"
#include "words.glsl"

ARGUMENTS(uint64_t result; uint64_t x; uint element_bytes; uint run;);

void main() {
  if (ITEM >= item_count) return;
  find_place(ITEM, run);
  move_word(run * element_bytes, x + uint64_t(index_in(1)) * element_bytes, result + uint64_t(index_in(0)) * element_bytes);
}

// Rows of a table by index, one element a thread.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "words.glsl"

ARGUMENTS(uint64_t result; uint64_t table; uint64_t indices; uint64_t fault;
          uint count; uint entries; uint width; uint table_stride; uint result_stride; uint element_bytes;);

void main() {
  uint row = ITEM;
  if (row >= count) return;
  const uint column = take(row, width);
  const uvec2 index = AT64(indices, row);
  if (index.y != 0 || index.x >= entries) {
    if (column == 0) AT128(fault, 0) = uvec4(index, entries, 1);  // An IndexFault.
    return;
  }
  move_word(element_bytes, table + uint64_t(index.x * table_stride + column) * element_bytes,
            result + uint64_t(row * result_stride + column) * element_bytes);
}

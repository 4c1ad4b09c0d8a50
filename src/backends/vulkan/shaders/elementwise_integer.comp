// Elementwise programs in int64, one element a thread.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"
#include "any_type.glsl"
#include "opcodes.glsl"
#include "places.glsl"

#define VALUE int64_t
#define RUN 1

int64_t load_operand(uint tensor) {
  const uint type = tensors[tensor].type, index = index_in(tensor);
  if (is_integer(type)) return load_integer(type, addresses[tensor], index);
  return int64_t(load_as_float(type, addresses[tensor], index));
}

void store_result(int64_t x) {
  if (is_integer(tensors[0].type)) store_integer(tensors[0].type, addresses[0], index_in(0), x);
  else store_float(tensors[0].type, addresses[0], index_in(0), float(x));
}

int64_t choose(int64_t condition, int64_t a, int64_t b) { return condition != 0 ? a : b; }

int64_t apply(uint opcode, int64_t a, int64_t b) {
  const bool too_far = uint64_t(b) > 63;
  switch (opcode) {
    SHARED_CASES(int64_t)
    case kBitAnd: return a & b;
    case kBitOr: return a | b;
    case kBitXor: return a ^ b;
    case kShiftLeft: return too_far ? 0 : a << uint(b);
    default: return a >> (too_far ? 63 : uint(b));
  }
}

#include "interpret.glsl"

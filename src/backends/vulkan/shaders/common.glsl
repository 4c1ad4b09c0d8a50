// What every shader starts with. Constants 0 and 1 are the back end's, and so are the first two push constants.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_scalar_block_layout : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint kThreads = 256;
layout(constant_id = 1) const uint kLanes = 32;

#define ARGUMENTS(members) \
  layout(push_constant, scalar) uniform Arguments { uint first_group; uint round_number; members }
#define TABLE layout(binding = 0, scalar) uniform Table
#define GROUP (first_group + gl_WorkGroupID.x)
#define LANE gl_SubgroupInvocationID
// By subgroup, since Vulkan does not say how local invocations are dealt to subgroups.
#define THREAD (gl_SubgroupID * kLanes + gl_SubgroupInvocationID)
#define ITEM (GROUP * kThreads + gl_LocalInvocationID.x)
#define UNROLL [[unroll]]

#define kInfinity uintBitsToFloat(0x7f800000u)
#define kNan uintBitsToFloat(0x7fc00000u)

// As in core/dtype.h.
const uint kFloat32 = 0, kFloat16 = 1, kBFloat16 = 2, kFloat64 = 3, kInt64 = 4, kInt32 = 5, kBool = 6, kUInt8 = 7,
           kInt8 = 8, kFloat8E4M3 = 9, kFloat8E5M2 = 10;

layout(buffer_reference, buffer_reference_align = 1, scalar) buffer Bits8 { uint8_t value; };
layout(buffer_reference, buffer_reference_align = 2, scalar) buffer Bits16 { uint16_t value; };
layout(buffer_reference, buffer_reference_align = 4, scalar) buffer Bits32 { uint value; };
layout(buffer_reference, buffer_reference_align = 8, scalar) buffer Bits64 { uvec2 value; };
layout(buffer_reference, buffer_reference_align = 16, scalar) buffer Bits128 { uvec4 value; };

// Element `index` of an array. Indices are 32 bits, and addresses 64.
#define AT8(base, index) Bits8((base) + uint64_t(index)).value
#define AT16(base, index) Bits16((base) + uint64_t(index) * 2).value
#define AT32(base, index) Bits32((base) + uint64_t(index) * 4).value
#define AT64(base, index) Bits64((base) + uint64_t(index) * 8).value
#define AT128(base, index) Bits128((base) + uint64_t(index) * 16).value

struct Divisor {
  uint value, multiplier, first_shift, second_shift;
};

// Divides `number`, and returns the remainder.
uint take(inout uint number, Divisor divisor) {
  uint high, low;
  umulExtended(number, divisor.multiplier, high, low);
  const uint quotient = (high + ((number - high) >> divisor.first_shift)) >> divisor.second_shift;
  const uint remainder = number - quotient * divisor.value;
  number = quotient;
  return remainder;
}

uint take(inout uint number, uint divisor) {
  const uint remainder = number % divisor;
  number /= divisor;
  return remainder;
}

uint to_bfloat16(float x) {
  const uint bits = floatBitsToUint(x);
  return (bits & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

// Two 16-bit floats in a word. packHalf2x16 may round towards zero.
uint narrow(uint type, vec2 x) {
  return type == kFloat16 ? packFloat2x16(f16vec2(x)) : to_bfloat16(x.x) | to_bfloat16(x.y) << 16;
}

vec2 widen(uint type, uint bits) {
  return type == kFloat16 ? vec2(unpackFloat2x16(bits)) : uintBitsToFloat(uvec2(bits << 16, bits & 0xffff0000u));
}

// These take float32, float16 and bfloat16.
float load(uint type, uint64_t base, uint index) {
  return type == kFloat32 ? uintBitsToFloat(AT32(base, index)) : widen(type, uint(AT16(base, index))).x;
}

void store(uint type, uint64_t base, uint index, float x) {
  if (type == kFloat32) AT32(base, index) = floatBitsToUint(x);
  else AT16(base, index) = uint16_t(narrow(type, vec2(x, 0)));
}

// Four elements in one access, from an index that is a multiple of four.
vec4 load4(uint type, uint64_t base, uint index) {
  if (type == kFloat32) return uintBitsToFloat(Bits128(base + uint64_t(index) * 4).value);
  const uvec2 bits = Bits64(base + uint64_t(index) * 2).value;
  return vec4(widen(type, bits.x), widen(type, bits.y));
}

void store4(uint type, uint64_t base, uint index, vec4 x) {
  if (type == kFloat32) Bits128(base + uint64_t(index) * 4).value = floatBitsToUint(x);
  else Bits64(base + uint64_t(index) * 2).value = uvec2(narrow(type, x.xy), narrow(type, x.zw));
}

// The same where the tensor may not be `aligned`, and its row may have fewer than four elements `left`.
vec4 load_run(uint type, bool aligned, uint64_t base, uint index, uint left) {
  if (aligned) return load4(type, base, index);
  vec4 x = vec4(0);
  UNROLL for (uint i = 0; i < 4; ++i) {
    if (i < left) x[i] = load(type, base, index + i);
  }
  return x;
}

void store_run(uint type, bool aligned, uint64_t base, uint index, uint left, vec4 x) {
  if (aligned) {
    store4(type, base, index, x);
    return;
  }
  UNROLL for (uint i = 0; i < 4; ++i) {
    if (i < left) store(type, base, index + i, x[i]);
  }
}

bvec4 is_within(uint left) { return lessThan(uvec4(0, 1, 2, 3), uvec4(left)); }
float sum_of(vec4 x) { return (x.x + x.y) + (x.z + x.w); }
float max_of(vec4 x) { return max(max(x.x, x.y), max(x.z, x.w)); }

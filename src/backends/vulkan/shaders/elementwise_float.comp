// Elementwise programs in float32, four elements a thread.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"
#include "any_type.glsl"
#include "opcodes.glsl"
#include "places.glsl"

#define REAL float
#define PI kPi
#define exponential exp
#include "powers.glsl"

#define VALUE vec4
#define RUN 4

vec4 load_operand(uint tensor) {
  const uint type = tensors[tensor].type, run = tensors[tensor].run, index = index_in(tensor);
  if (run == kVector && type <= kBFloat16) return load4(type, addresses[tensor], index);
  vec4 x;
  const uint count = run == kRepeated ? 1 : min(4, width - place[0]);
  [[dont_unroll]] for (uint i = 0; i < count; ++i) {
    const float element = load_as_float(type, addresses[tensor], index + i * tensors[tensor].strides[0]);
    x = mix(vec4(element), x, is_within(i));
  }
  return x;
}

void store_result(vec4 x) {
  const uint type = tensors[0].type, index = index_in(0);
  if (tensors[0].run == kVector && type <= kBFloat16) {
    store4(type, addresses[0], index, x);
    return;
  }
  [[dont_unroll]] for (uint i = 0; i < min(4, width - place[0]); ++i, x = x.yzwx) {
    store_float(type, addresses[0], index + i * tensors[0].strides[0], x.x);
  }
}

float apply_to_one(uint opcode, float a, float b) {
  switch (opcode) {
    SHARED_CASES(float)
    case kDiv: return divide(a, b);
    case kPow: return power(a, b);
    case kLeakyRelu: return a < 0 ? a * b : a;
    case kAtan2: return angle(a, b);
    case kExp: return exp(a);
    case kLog: return logarithm(a);
    case kSqrt: return sqrt(a);
    case kRsqrt: return inversesqrt(a);
    case kSin:
    case kCos: return turned_sine(a, int(opcode - kSin));
    case kTanh: return hyperbolic_tangent(a);
    case kErf: return error_function(a);
    case kSigmoid: return sigmoid(a);
    case kGelu: return gelu(a);
    case kGeluTanh: return gelu_tanh(a);
    case kFloor: return floor(a);
    case kCeil: return ceil(a);
    case kRound: return roundEven(a);
    case kAtan: return arctangent(a);
    default: return softplus(a);
  }
}

vec4 choose(vec4 condition, vec4 a, vec4 b) { return mix(a, b, equal(condition, vec4(0))); }

vec4 apply(uint opcode, vec4 a, vec4 b) {
  if (opcode == kAdd) return a + b;
  if (opcode == kMul) return a * b;
  if (opcode == kSub) return a - b;
  if (opcode == kSilu) return EACH4(silu, a);
  if (opcode >= kRoundToFloat16) {
    const uint type = opcode == kRoundToFloat16 ? kFloat16 : kBFloat16;
    const uvec2 bits = uvec2(narrow(type, a.xy), narrow(type, a.zw));
    return vec4(widen(type, bits.x), widen(type, bits.y));
  }
  // The rarer ones are compiled once, not four times.
  [[dont_unroll]] for (uint i = 0; i < 4; ++i, b = b.yzwx) a = vec4(a.yzw, apply_to_one(opcode, a.x, b.x));
  return a;
}

#include "interpret.glsl"

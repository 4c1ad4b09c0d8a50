// Elementwise programs in float64, one element a thread. The only shader that needs shaderFloat64.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"
#include "math_double.glsl"
#include "any_type.glsl"
#include "opcodes.glsl"
#include "places.glsl"

#define REAL double
#define PI kPiDouble
#include "powers.glsl"

#define VALUE double
#define RUN 1

double load_operand(uint tensor) {
  const uint type = tensors[tensor].type, index = index_in(tensor);
  if (type == kFloat64) return packDouble2x32(AT64(addresses[tensor], index));
  if (is_integer(type)) return double(load_integer(type, addresses[tensor], index));
  return load_as_float(type, addresses[tensor], index);
}

void store_result(double x) {
  const uint type = tensors[0].type, index = index_in(0);
  if (type == kFloat64) AT64(addresses[0], index) = unpackDouble2x32(x);
  else if (is_integer(type)) store_integer(type, addresses[0], index, type == kBool ? int64_t(x != 0) : int64_t(x));
  else store(type, addresses[0], index, float(x));
}

double choose(double condition, double a, double b) { return condition != 0 ? a : b; }

double apply(uint opcode, double a, double b) {
  switch (opcode) {
    SHARED_CASES(double)
    case kDiv: return a / b;
    case kPow: return power(a, b);
    case kLeakyRelu: return a < 0 ? a * b : a;
    case kAtan2: return angle(a, b);
    case kExp: return exponential(a);
    case kLog: return logarithm(a);
    case kSqrt: return sqrt(a);
    case kRsqrt: return 1 / sqrt(a);
    case kSin:
    case kCos: return turned_sine(a, int(opcode - kSin));
    case kTanh: return hyperbolic_tangent(a);
    case kErf: return error_function(a);
    case kSigmoid:
    case kSilu: return (opcode == kSilu ? a : 1) / (1 + exponential(-a));
    case kGelu: return a / 2 * (1 + error_function(0.7071067811865476lf * a));
    case kGeluTanh: return a / (1 + exponential(-1.5957691216057308lf * (a + 0.044715lf * a * a * a)));
    case kFloor: return floor(a);
    case kCeil: return ceil(a);
    case kRound: return roundEven(a);
    case kAtan: return arctangent(a);
    default: return (a < 0 ? 0 : a) + log_of_ratio(1 / (1 + 2 * exponential(abs(a))));
  }
}

#include "interpret.glsl"

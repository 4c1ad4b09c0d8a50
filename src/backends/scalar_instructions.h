// The elementwise instructions that every back end runs one element at a time: those on bits, and those on float64.
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/host_device.h"
#include "ops/elementwise.h"

namespace headrace {

// A shift by a negative amount, or by the whole width, moves every bit out, as in PyTorch.
constexpr int64_t apply_to_bits(Opcode opcode, int64_t a, int64_t b) {
  const bool too_far = static_cast<uint64_t>(b) > 63;
  switch (opcode) {
    case Opcode::kBitAnd: return a & b;
    case Opcode::kBitOr: return a | b;
    case Opcode::kBitXor: return a ^ b;
    case Opcode::kShiftLeft: return too_far ? 0 : a << b;
    default: return a >> (too_far ? 63 : b);
  }
}

// For the opcodes that only floats have, but for the two that round to 16 bits, which only float32 programs hold.
HEADRACE_HOST_DEVICE inline double apply_to_doubles(Opcode opcode, double a, double b) {
  switch (opcode) {
    case Opcode::kDiv: return a / b;
    case Opcode::kPow: return pow(a, b);
    case Opcode::kLeakyRelu: return a < 0 ? a * b : a;
    case Opcode::kAtan2: return atan2(a, b);
    case Opcode::kExp: return exp(a);
    case Opcode::kLog: return log(a);
    case Opcode::kSqrt: return sqrt(a);
    case Opcode::kRsqrt: return 1 / sqrt(a);
    case Opcode::kSin: return sin(a);
    case Opcode::kCos: return cos(a);
    case Opcode::kTanh: return tanh(a);
    case Opcode::kErf: return erf(a);
    case Opcode::kSigmoid: return 1 / (1 + exp(-a));
    case Opcode::kSilu: return a / (1 + exp(-a));
    case Opcode::kGelu: return a / 2 * (1 + erf(0.7071067811865476 * a));
    case Opcode::kGeluTanh: return a / 2 * (1 + tanh(0.7978845608028654 * (a + 0.044715 * a * a * a)));
    case Opcode::kFloor: return floor(a);
    case Opcode::kCeil: return ceil(a);
    case Opcode::kRound: return rint(a);
    case Opcode::kAtan: return atan(a);
    default: return (a < 0 ? 0 : a) + log1p(exp(-fabs(a)));
  }
}

}  // namespace headrace

// A short straight-line program, run once for each element.
#pragma once

#include <array>

#include "ops/op_base.h"

namespace headrace {

// Comparisons and logic give 0 or 1 and take any nonzero as true. kMin, kMax and kRelu pass NaN on.
// clang-format off
enum class Opcode : uint8_t {
  // In both domains. kSelect is a ? b : c.
  kConstant,
  kNeg, kAbs, kRelu, kNot,
  kAdd, kSub, kMul, kMin, kMax, kEqual, kNotEqual, kLess, kLessEqual, kAnd, kOr,
  kBitAnd, kBitOr, kBitXor, kShiftLeft, kShiftRight,  // In the integer domain only.
  kSelect,
  // In the float domain only. kLeakyRelu is a < 0 ? a * b : a, kAtan2 the angle of the point (b, a), and kRound takes
  // halves to the even neighbour. The last two round to that type and widen again.
  kDiv, kPow, kLeakyRelu, kAtan2,
  kExp, kLog, kSqrt, kRsqrt, kSin, kCos, kTanh, kErf, kSigmoid, kSilu, kGelu, kGeluTanh, kFloor,
  kCeil, kRound, kAtan, kSoftplus,
  kRoundToFloat16, kRoundToBFloat16,
};
// clang-format on

constexpr int arity(Opcode opcode) {
  if (opcode == Opcode::kConstant) return 0;
  if (opcode == Opcode::kSelect) return 3;
  const bool binary =
      (opcode >= Opcode::kAdd && opcode <= Opcode::kShiftRight) || (opcode >= Opcode::kDiv && opcode <= Opcode::kAtan2);
  return binary ? 2 : 1;
}

constexpr bool is_float_only(Opcode opcode) { return opcode >= Opcode::kDiv; }
constexpr bool is_integer_only(Opcode opcode) { return opcode >= Opcode::kBitAnd && opcode <= Opcode::kShiftRight; }

struct Instruction {
  Opcode opcode = Opcode::kConstant;
  std::array<uint8_t, 3> registers{};  // The first arity(opcode) are read.
  float constant = 0;

  auto fields() const { return std::tie(opcode, registers, constant); }
};

// What the registers hold: float32, int64 or float64.
enum class Domain : uint8_t { kFloat, kInteger, kDouble };

// Operands of any dtype, each of the result's shape (broadcast ones have strides of 0) -> `result`.
// Operand i is converted to the domain and loaded into register i, and each instruction defines the next register.
// The last register is converted to the result's dtype as a C++ cast would: floats round to nearest even, integers
// truncate, bool tests for nonzero. So a cast is a program with one operand and no instruction.
struct Elementwise : StridedOp {
  static constexpr std::string_view kName = "elementwise";
  static constexpr size_t kMaxOperands = 8;
  static constexpr size_t kMaxInstructions = 16;
  TensorType result;
  Domain domain = Domain::kFloat;
  std::vector<Instruction> program;

  auto fields() const { return std::tie(result.dtype, result.shape, domain, program); }
  TensorType infer(OperandTypes operands) const;
  static bool may_overwrite(size_t /*operand*/) { return true; }
};

}  // namespace headrace

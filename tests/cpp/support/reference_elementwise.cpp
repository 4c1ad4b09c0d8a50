#include <cmath>
#include <numbers>

#include "core/error.h"
#include "support/reference_ops.h"

namespace headrace::testing {
namespace {

// Also right for integers, which a double holds exactly up to 2^53.
double apply(const Instruction& instruction, double a, double b, double c) {
  switch (instruction.opcode) {
    case Opcode::kConstant: return instruction.constant;
    case Opcode::kNeg: return -a;
    case Opcode::kAbs: return std::abs(a);
    case Opcode::kRelu: return activate(Activation::kRelu, a);
    case Opcode::kNot: return static_cast<double>(a == 0);
    case Opcode::kAdd: return a + b;
    case Opcode::kSub: return a - b;
    case Opcode::kMul: return a * b;
    case Opcode::kMin: return a < b || std::isnan(a) ? a : b;
    case Opcode::kMax: return a > b || std::isnan(a) ? a : b;
    case Opcode::kEqual: return static_cast<double>(a == b);
    case Opcode::kNotEqual: return static_cast<double>(a != b);
    case Opcode::kLess: return static_cast<double>(a < b);
    case Opcode::kLessEqual: return static_cast<double>(a <= b);
    case Opcode::kAnd: return static_cast<double>(a != 0 && b != 0);
    case Opcode::kOr: return static_cast<double>(a != 0 || b != 0);
    case Opcode::kBitAnd: return static_cast<double>(static_cast<int64_t>(a) & static_cast<int64_t>(b));
    case Opcode::kBitOr: return static_cast<double>(static_cast<int64_t>(a) | static_cast<int64_t>(b));
    case Opcode::kBitXor: return static_cast<double>(static_cast<int64_t>(a) ^ static_cast<int64_t>(b));
    case Opcode::kShiftLeft: return b < 0 || b > 63 ? 0 : a * std::exp2(b);
    case Opcode::kShiftRight: return std::floor(a / std::exp2(b < 0 ? 63 : b));
    case Opcode::kSelect: return a != 0 ? b : c;
    case Opcode::kDiv: return a / b;
    case Opcode::kPow: return std::pow(a, b);
    case Opcode::kExp: return std::exp(a);
    case Opcode::kLog: return std::log(a);
    case Opcode::kSqrt: return std::sqrt(a);
    case Opcode::kRsqrt: return 1 / std::sqrt(a);
    case Opcode::kSin: return std::sin(a);
    case Opcode::kCos: return std::cos(a);
    case Opcode::kTanh: return std::tanh(a);
    case Opcode::kErf: return std::erf(a);
    case Opcode::kSigmoid: return 1 / (1 + std::exp(-a));
    case Opcode::kSilu: return activate(Activation::kSilu, a);
    case Opcode::kGelu: return activate(Activation::kGelu, a);
    case Opcode::kGeluTanh: return activate(Activation::kGeluTanh, a);
    case Opcode::kFloor: return std::floor(a);
    case Opcode::kCeil: return std::ceil(a);
    case Opcode::kRound: return std::nearbyint(a);
    case Opcode::kAtan: return std::atan(a);
    case Opcode::kAtan2: return std::atan2(a, b);
    case Opcode::kLeakyRelu: return a < 0 ? a * b : a;
    case Opcode::kSoftplus: return std::max(a, 0.0) + std::log1p(std::exp(-std::abs(a)));
    case Opcode::kRoundToFloat16: return round_to(DType::kFloat16, a);
    case Opcode::kRoundToBFloat16: return round_to(DType::kBFloat16, a);
  }
  throw InternalError("The reference does not know this opcode.");
}

double to_domain(Domain domain, DType dtype, double value) {
  if (domain == Domain::kInteger) return std::trunc(value);
  return is_compute_float(dtype) || domain == Domain::kDouble ? value : round_to(DType::kFloat32, value);
}

}  // namespace

double activate(Activation activation, double x) {
  using std::numbers::pi;
  switch (activation) {
    case Activation::kRelu: return x < 0 ? 0 : x;
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kGelu: return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::kGeluTanh: return x / 2 * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x)));
    default: return x;
  }
}

void compute(const Elementwise& op, HostOperands operands, HostTensor& y) {
  std::array<double, Elementwise::kMaxOperands + Elementwise::kMaxInstructions> registers{};
  for (size_t i = 0; i < y.values.size(); ++i) {
    size_t count = 0;
    for (const HostTensor* x : operands) registers[count++] = to_domain(op.domain, x->type.dtype, x->values[i]);
    for (const Instruction& instruction : op.program) {
      const auto [a, b, c] = instruction.registers;
      registers[count++] = apply(instruction, registers[a], registers[b], registers[c]);
    }
    y.values[i] = is_float(y.type.dtype) ? registers[count - 1] : round_to(y.type.dtype, registers[count - 1]);
  }
}

}  // namespace headrace::testing

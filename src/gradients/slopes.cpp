#include "gradients/slopes.h"

#include <numbers>

#include "core/error.h"

namespace headrace::gradients {
namespace {

using build::call;
using build::Term;

constexpr float kRootHalf = std::numbers::sqrt2_v<float> / 2;
constexpr float kInverseRootPi = std::numbers::inv_sqrtpi_v<float>;

Term zero(Term beside) { return number(beside, 0); }
Term one(Term beside) { return number(beside, 1); }

Term gelu_slope(Term x) {
  const Term t = x * kRootHalf;
  return call(Opcode::kErf, t) * 0.5F + 0.5F + t * kInverseRootPi * call(Opcode::kExp, -(t * t));
}

// The approximation is x * sigmoid(x * (a + b x^2)).
Term gelu_tanh_slope(Term x) {
  constexpr float kA = 4 * kRootHalf * kInverseRootPi;
  const Term cubic = x * x * (kA * 0.044715F);
  const Term factor = cubic + kA;
  const Term s = call(Opcode::kSigmoid, x * factor);
  return s + (s - s * s) * x * (factor + cubic + cubic);
}

// A tie shares the gradient.
Term to_the_smaller(Term dy, Term mine, Term other) {
  return select(is_less(other, mine), zero(dy), select(is_equal(mine, other), dy * 0.5F, dy));
}

Term through_power(size_t operand, Term dy, Term a, Term b) {
  if (operand == 0) return select(is_equal(b, zero(b)), zero(b), dy * b * call(Opcode::kPow, a, b - 1));
  const Term is_level = call(Opcode::kAnd, is_equal(a, zero(a)), call(Opcode::kLessEqual, zero(b), b));
  return select(is_level, zero(a), dy * call(Opcode::kPow, a, b) * call(Opcode::kLog, a));
}

Term through_binary(Opcode opcode, size_t operand, Term dy, Term a, Term b) {
  const bool first = operand == 0;
  switch (opcode) {
    case Opcode::kAdd: return dy;
    case Opcode::kSub: return first ? dy : -dy;
    case Opcode::kMul: return dy * (first ? b : a);
    case Opcode::kDiv: return first ? dy / b : -dy * (a / b / b);
    case Opcode::kMin: return first ? to_the_smaller(dy, a, b) : to_the_smaller(dy, b, a);
    case Opcode::kMax: return first ? to_the_smaller(dy, b, a) : to_the_smaller(dy, a, b);
    case Opcode::kPow: return through_power(operand, dy, a, b);
    case Opcode::kLeakyRelu:
      return first ? select(is_less(zero(a), a), dy, dy * b) : select(is_less(zero(a), a), zero(a), dy * a);
    case Opcode::kAtan2: return dy * (first ? b : -a) / (a * a + b * b);
    default: throw InternalError("An instruction with no slope was differentiated.");
  }
}

}  // namespace

Term through(Opcode opcode, size_t operand, Term dy, Term a, Term b) {
  const auto result = [&] { return call(opcode, a); };
  const auto square = [](Term x) { return x * x; };
  switch (opcode) {
    case Opcode::kNeg: return -dy;
    case Opcode::kAbs: return dy * (is_less(zero(a), a) - is_less(a, zero(a)));
    case Opcode::kRelu: return select(call(Opcode::kLessEqual, a, zero(a)), zero(a), dy);
    case Opcode::kSelect: return operand == 1 ? select(a, dy, zero(a)) : select(a, zero(a), dy);
    case Opcode::kExp: return dy * result();
    case Opcode::kLog: return dy / a;
    case Opcode::kSqrt: return dy * 0.5F / result();
    case Opcode::kRsqrt: {
      const Term y = result();
      return dy * -0.5F * y * y * y;
    }
    case Opcode::kSin: return dy * call(Opcode::kCos, a);
    case Opcode::kCos: return -dy * call(Opcode::kSin, a);
    case Opcode::kTanh: return dy * (one(a) - square(result()));
    case Opcode::kErf: return dy * (2 * kInverseRootPi) * call(Opcode::kExp, -square(a));
    case Opcode::kSigmoid: {
      const Term y = result();
      return dy * y * (one(a) - y);
    }
    case Opcode::kSilu: {
      const Term s = call(Opcode::kSigmoid, a);
      return dy * s * (a * (one(a) - s) + 1);
    }
    case Opcode::kGelu: return dy * gelu_slope(a);
    case Opcode::kGeluTanh: return dy * gelu_tanh_slope(a);
    case Opcode::kAtan: return dy / (square(a) + 1);
    case Opcode::kSoftplus: return dy * call(Opcode::kSigmoid, a);
    case Opcode::kFloor:
    case Opcode::kCeil:
    case Opcode::kRound: return zero(dy);
    case Opcode::kRoundToFloat16:
    case Opcode::kRoundToBFloat16: return dy;
    default: return through_binary(opcode, operand, dy, a, b);
  }
}

bool is_flat(Opcode opcode, size_t operand) {
  return opcode == Opcode::kNot || (opcode >= Opcode::kEqual && opcode <= Opcode::kShiftRight) ||
         (opcode == Opcode::kSelect && operand == 0);
}

Term through(Activation activation, Term dy, Term x) {
  switch (activation) {
    case Activation::kNone: return dy;
    case Activation::kRelu: return through(Opcode::kRelu, 0, dy, x, x);
    case Activation::kSilu: return through(Opcode::kSilu, 0, dy, x, x);
    case Activation::kGelu: return through(Opcode::kGelu, 0, dy, x, x);
    case Activation::kGeluTanh: return through(Opcode::kGeluTanh, 0, dy, x, x);
  }
  throw InternalError("An activation is out of range.");
}

}  // namespace headrace::gradients

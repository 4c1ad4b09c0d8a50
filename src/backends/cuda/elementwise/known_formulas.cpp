#include "backends/cuda/elementwise/known_formulas.h"

#include <numbers>

namespace headrace::cuda {
namespace {

using Bindings = std::array<int, kMostFormulaOperands>;

// An expression, or with a `letter` one of a Formula's operands.
struct Pattern {
  Opcode opcode = Opcode::kConstant;
  std::vector<Pattern> arguments;
  float constant = 0;
  int letter = -1;
};

Pattern call(Opcode opcode, const Pattern& a) { return {opcode, {a}}; }
Pattern operator+(const Pattern& a, const Pattern& b) { return {Opcode::kAdd, {a, b}}; }
Pattern operator*(const Pattern& a, const Pattern& b) { return {Opcode::kMul, {a, b}}; }

// As gradients/slopes.cpp spells it.
Pattern gelu_slope(const Pattern& x) {
  const Pattern half{.constant = 0.5F};
  const Pattern t = x * Pattern{.constant = std::numbers::sqrt2_v<float> / 2};
  const Pattern density =
      t * Pattern{.constant = std::numbers::inv_sqrtpi_v<float>} * call(Opcode::kExp, call(Opcode::kNeg, t * t));
  return call(Opcode::kErf, t) * half + half + density;
}

std::vector<std::pair<Formula, Pattern>> formulas(Opcode rounding) {
  const Pattern a{.letter = 0};
  const Pattern b{.letter = 1};
  const Pattern c{.letter = 2};
  return {{Formula::kCast, a},
          {Formula::kSum, a + b},
          {Formula::kSumOfThree, call(rounding, a + b) + c},
          {Formula::kScaled, a * b},
          {Formula::kGatedGelu, a * call(rounding, call(Opcode::kGelu, b))},
          {Formula::kGatedGeluSlope, call(rounding, a * b) * gelu_slope(c)}};
}

struct Matcher {
  std::span<const Instruction> program;
  int operand_count;

  // Every instruction of two arguments in a Pattern is commutative.
  std::optional<Bindings> match(const Pattern& pattern, int source, std::optional<Bindings> bound) const {
    if (!bound || (pattern.letter >= 0) != (source < operand_count)) return std::nullopt;
    if (pattern.letter >= 0) {
      int& operand = bound->at(pattern.letter);
      if (operand >= 0 && operand != source) return std::nullopt;
      operand = source;
      return bound;
    }
    const Instruction& instruction = program[source - operand_count];
    if (instruction.opcode != pattern.opcode) return std::nullopt;
    const std::vector<Pattern>& arguments = pattern.arguments;
    if (arguments.empty()) return instruction.constant == pattern.constant ? bound : std::nullopt;
    const int first = instruction.registers[0];
    const int second = instruction.registers[1];
    if (arguments.size() == 1) return match(arguments[0], first, bound);
    const std::optional<Bindings> in_order = match(arguments[1], second, match(arguments[0], first, bound));
    return in_order ? in_order : match(arguments[1], first, match(arguments[0], second, bound));
  }
};

}  // namespace

std::optional<FormulaMatch> match_formula(const Elementwise& op, size_t operand_count) {
  static const auto kOfFloat16 = formulas(Opcode::kRoundToFloat16);
  static const auto kOfBFloat16 = formulas(Opcode::kRoundToBFloat16);
  if (op.domain != Domain::kFloat || size_bytes(op.result.dtype) != 2) return std::nullopt;
  const Matcher matcher{op.program, static_cast<int>(operand_count)};
  const auto last = static_cast<int>(operand_count + op.program.size()) - 1;
  for (const auto& [formula, pattern] : op.result.dtype == DType::kFloat16 ? kOfFloat16 : kOfBFloat16) {
    if (const auto bound = matcher.match(pattern, last, FormulaMatch{}.operands)) return FormulaMatch{formula, *bound};
  }
  return std::nullopt;
}

}  // namespace headrace::cuda

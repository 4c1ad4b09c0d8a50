// Writes an elementwise program as arithmetic on its operands.
#pragma once

#include <array>
#include <tuple>

#include "graph/graph.h"

namespace headrace::build {

class Formula;

// A register of a formula.
struct Term {
  Formula* formula = nullptr;
  uint8_t index = 0;
};

class Formula {
 public:
  explicit Formula(std::vector<Value> operands) : operands_(std::move(operands)) {}

  Term add(Opcode opcode, Term a, Term b = {}, Term c = {});
  Term constant(float number);
  // One node in the float or double domain, on the operands that `result` reads. They broadcast together.
  Value finish(Graph& graph, Term result, DType dtype) const;

 private:
  std::vector<Value> operands_;
  std::vector<Instruction> program_;
};

// formula(graph, dtype, [](Term x, Term y) { return x * y + 1; }, x, y)
template <class Write, class... Values>
Value formula(Graph& graph, DType dtype, Write write, Values... operands) {
  Formula formula({operands...});
  std::array<Term, sizeof...(Values)> terms;
  for (size_t i = 0; i < terms.size(); ++i) terms.at(i) = {&formula, static_cast<uint8_t>(i)};
  return formula.finish(graph, std::apply(write, terms), dtype);
}

inline Term call(Opcode opcode, Term a, Term b = {}, Term c = {}) { return a.formula->add(opcode, a, b, c); }
// A constant of the formula that `beside` belongs to.
inline Term number(Term beside, float value) { return beside.formula->constant(value); }

inline Term operator-(Term a) { return call(Opcode::kNeg, a); }
inline Term operator+(Term a, Term b) { return call(Opcode::kAdd, a, b); }
inline Term operator-(Term a, Term b) { return call(Opcode::kSub, a, b); }
inline Term operator*(Term a, Term b) { return call(Opcode::kMul, a, b); }
inline Term operator/(Term a, Term b) { return call(Opcode::kDiv, a, b); }
inline Term operator+(Term a, float b) { return a + number(a, b); }
inline Term operator-(Term a, float b) { return a - number(a, b); }
inline Term operator*(Term a, float b) { return a * number(a, b); }
inline Term is_less(Term a, Term b) { return call(Opcode::kLess, a, b); }
inline Term is_equal(Term a, Term b) { return call(Opcode::kEqual, a, b); }
inline Term select(Term condition, Term yes, Term no) { return call(Opcode::kSelect, condition, yes, no); }

}  // namespace headrace::build

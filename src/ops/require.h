// Checks that shape rules share.
#pragma once

#include <fmt/core.h>

#include "core/error.h"
#include "ops/op_base.h"

namespace headrace {

// Reads an op's operands, throwing ShapeError in the op's name when one is not as the rule wants.
class Require {
 public:
  Require(std::string_view op, OperandTypes operands) : op_(op), operands_(operands) {}

  [[noreturn]] void fail(std::string_view problem) const;
  void that(bool holds, std::string_view problem) const {
    if (!holds) fail(problem);
  }
  void count(size_t operand_count) const;
  const TensorType& present(size_t operand) const;
  const TensorType& rank(size_t operand, size_t rank) const;
  const TensorType& floats(size_t operand, size_t rank) const;
  void type_if_present(size_t operand, const TensorType& wanted) const;
  // The operands from `first` on are a norm's optional weight and bias: rows of x's dtype, or all of float32.
  void affine(size_t first, size_t count, const TensorType& x) const;
  void type(size_t operand, const TensorType& wanted) const;

 private:
  std::string_view op_;
  OperandTypes operands_;
};

}  // namespace headrace

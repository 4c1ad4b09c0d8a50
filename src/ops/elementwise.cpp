#include "ops/elementwise.h"

#include "ops/require.h"

namespace headrace {

TensorType Elementwise::infer(OperandTypes operands) const {
  const Require require(kName, operands);
  require.that(operands.size() <= kMaxOperands && program.size() <= kMaxInstructions, "the program is too large");
  require.that(!operands.empty() || !program.empty(), "the program is empty");
  for (size_t i = 0; i < operands.size(); ++i) {
    require.that(require.present(i).shape == result.shape, "each operand must have the result's shape");
  }
  require.that(!is_float(result.dtype) || size_bytes(result.dtype) > 1, "8-bit floats can only be read");
  size_t defined = operands.size();
  for (const Instruction& instruction : program) {
    require.that(domain != Domain::kInteger || !is_float_only(instruction.opcode), "an instruction needs floats");
    require.that(domain == Domain::kInteger || !is_integer_only(instruction.opcode), "an instruction needs integers");
    for (int i = 0; i < arity(instruction.opcode); ++i) {
      require.that(instruction.registers.at(i) < defined, "a register is read before it is defined");
    }
    ++defined;
  }
  return result;
}

}  // namespace headrace

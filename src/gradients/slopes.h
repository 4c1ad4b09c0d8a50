// The derivative of each elementwise instruction.
#pragma once

#include "graph/formula.h"

namespace headrace::gradients {

// What `dy`, the gradient of opcode(a, b, c), gives to one of those three. Kinks and ties go as in PyTorch.
build::Term through(Opcode opcode, size_t operand, build::Term dy, build::Term a, build::Term b);
// Nothing flows to that operand: the result is a step function of it.
bool is_flat(Opcode opcode, size_t operand);
build::Term through(Activation activation, build::Term dy, build::Term x);

}  // namespace headrace::gradients

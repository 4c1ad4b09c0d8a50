// The float instructions of an elementwise program, each on a block of elements.
#pragma once

#include "ops/elementwise.h"

namespace headrace::cpu {

// All four are padded buffers; the first arity(opcode) arguments are read, and the result may be one of them.
void execute(const Instruction& instruction, const std::array<const float*, 3>& arguments, float* result,
             int64_t count);

}  // namespace headrace::cpu

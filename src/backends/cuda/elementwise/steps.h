// An elementwise program as the interpreter runs it, with as little as possible passing through shared memory.
#pragma once

#include <span>

#include "ops/elementwise.h"

namespace headrace::cuda {

// Where a step finds an argument. A slot is a thread's place in shared memory, and operand i starts in slot i.
enum class Held : uint8_t {
  kPrevious,  // The result of the step before, which is still in machine registers.
  kConstant,
  kSlot,
  kFloat16Slot,  // An operand that is still as it was fetched.
  kBFloat16Slot,
};

struct Argument {
  Held held = Held::kPrevious;
  int slot = 0;
  float constant = 0;
};

struct Step {
  Opcode opcode = Opcode::kConstant;  // Which here passes its first argument on.
  int arity = 1;
  int slot = -1;  // For its result, if a step other than the next reads it.
  std::array<Argument, 3> arguments;
};

struct Steps {
  int count = 0, slots = 0;
  std::array<Step, Elementwise::kMaxInstructions> steps;
};

// There is at least one step, and the last gives the result.
Steps compile_steps(std::span<const Instruction> program, std::span<const Held> operands);

}  // namespace headrace::cuda

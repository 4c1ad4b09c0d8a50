#include "backends/cuda/elementwise/steps.h"

#include <algorithm>
#include <bit>

namespace headrace::cuda {
namespace {

constexpr size_t kMostRegisters = Elementwise::kMaxOperands + Elementwise::kMaxInstructions;

std::span<const uint8_t> registers_read(const Instruction& instruction) {
  return std::span(instruction.registers).first(arity(instruction.opcode));
}

}  // namespace

Steps compile_steps(std::span<const Instruction> program, std::span<const Held> operands) {
  const auto first = static_cast<int>(operands.size());
  const int end = first + static_cast<int>(program.size());
  // An instruction is known by the register that it defines.
  std::array<int, kMostRegisters> last_reader{};
  for (int i = first; i < end; ++i) {
    for (const uint8_t read : registers_read(program[i - first])) last_reader.at(read) = i;
  }
  const auto is_constant = [&](int i) { return i >= first && program[i - first].opcode == Opcode::kConstant; };

  Steps result{.slots = first};
  std::array<Argument, kMostRegisters> places;
  for (int i = 0; i < first; ++i) places.at(i) = {operands[i], i};
  unsigned taken = (1U << first) - 1;
  int previous = -1;
  for (int i = first; i < end; ++i) {
    const Instruction& instruction = program[i - first];
    if (is_constant(i)) {
      places.at(i) = {.held = Held::kConstant, .constant = instruction.constant};
      continue;
    }
    Step& step = result.steps.at(result.count++);
    step = {.opcode = instruction.opcode, .arity = arity(instruction.opcode)};
    auto* argument = step.arguments.begin();
    for (const uint8_t read : registers_read(instruction)) {
      const Argument& place = places.at(read);
      *argument++ = read == previous ? Argument{} : place;
      if (last_reader.at(read) == i && place.held >= Held::kSlot) taken &= ~(1U << place.slot);
    }
    previous = i;
    int next = i + 1;
    while (next < end && is_constant(next)) ++next;
    if (last_reader.at(i) <= next) continue;
    step.slot = std::countr_one(taken);
    taken |= 1U << step.slot;
    places.at(i) = {Held::kSlot, step.slot};
    result.slots = std::max(result.slots, step.slot + 1);
  }
  if (previous != end - 1) result.steps.at(result.count++).arguments[0] = places.at(end - 1);
  return result;
}

}  // namespace headrace::cuda

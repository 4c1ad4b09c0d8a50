#include "graph/formula.h"

#include <algorithm>

#include "graph/build.h"

namespace headrace::build {

Term Formula::add(Opcode opcode, Term a, Term b, Term c) {
  program_.push_back({opcode, {a.index, b.index, c.index}});
  return {this, static_cast<uint8_t>(operands_.size() + program_.size() - 1)};
}

Term Formula::constant(float number) {
  auto found = std::ranges::find_if(
      program_, [&](const Instruction& it) { return it.opcode == Opcode::kConstant && it.constant == number; });
  if (found == program_.end()) found = program_.insert(found, {.opcode = Opcode::kConstant, .constant = number});
  return {this, static_cast<uint8_t>(operands_.size() + (found - program_.begin()))};
}

Value Formula::finish(Graph& graph, Term result, DType dtype) const {
  const size_t count = operands_.size();
  std::vector<bool> is_read(count + program_.size());
  is_read[result.index] = true;
  for (size_t i = program_.size(); i-- > 0;) {
    if (!is_read[count + i]) continue;
    for (int k = 0; k < arity(program_[i].opcode); ++k) is_read[program_[i].registers.at(k)] = true;
  }

  Elementwise op{.result = {dtype, {}}, .domain = dtype == DType::kFloat64 ? Domain::kDouble : Domain::kFloat};
  std::vector<Value> operands;
  std::vector<uint8_t> renamed(is_read.size());
  for (size_t i = 0; i < count; ++i) {
    if (operands_[i] == kNoValue) continue;
    op.result.shape = broadcast_shapes(op.result.shape, graph.shape(operands_[i]));
    if (!is_read[i]) continue;
    if (graph.dtype(operands_[i]) == DType::kFloat64) op.domain = Domain::kDouble;
    renamed[i] = static_cast<uint8_t>(operands.size());
    operands.push_back(operands_[i]);
  }
  for (size_t i = 0; i < program_.size(); ++i) {
    if (!is_read[count + i]) continue;
    renamed[count + i] = static_cast<uint8_t>(operands.size() + op.program.size());
    Instruction& instruction = op.program.emplace_back(program_[i]);
    for (int k = 0; k < 3; ++k) {
      instruction.registers.at(k) = k < arity(instruction.opcode) ? renamed[instruction.registers.at(k)] : 0;
    }
  }
  if (result.index < count) return broadcast(graph, cast(graph, operands[0], dtype), op.result.shape);
  for (Value& operand : operands) operand = broadcast(graph, operand, op.result.shape);
  return graph.add(std::move(op), std::move(operands));
}

}  // namespace headrace::build

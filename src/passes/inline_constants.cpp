#include <algorithm>

#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {
namespace {

// Each constant operand becomes an instruction at the start of the program.
Value inline_in_program(Graph& graph, Value value) {
  const Elementwise& op = *graph[value].as<Elementwise>();
  const std::vector<Value>& operands = graph[value].operands;
  const auto is_constant = [&](Value operand) { return constant_at(graph, operand).has_value(); };
  const auto count = static_cast<size_t>(std::ranges::count_if(operands, is_constant));
  if (count == 0 || op.domain != Domain::kFloat || op.program.empty() ||
      op.program.size() + count > Elementwise::kMaxInstructions) {
    return kNoValue;
  }
  Elementwise inlined{.result = op.result, .domain = op.domain};
  std::vector<Value> kept;
  std::array<uint8_t, Elementwise::kMaxOperands> moved{};
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::optional<float> number = constant_at(graph, operands[i]);
    moved.at(i) = static_cast<uint8_t>(number ? operands.size() - count + inlined.program.size() : kept.size());
    if (number) {
      inlined.program.push_back({.opcode = Opcode::kConstant, .constant = *number});
    } else {
      kept.push_back(operands[i]);
    }
  }
  for (Instruction instruction : op.program) {
    for (int i = 0; i < arity(instruction.opcode); ++i) {
      uint8_t& source = instruction.registers.at(i);
      if (source < operands.size()) source = moved.at(source);
    }
    inlined.program.push_back(instruction);
  }
  return graph.add(std::move(inlined), std::move(kept));
}

// Each constant part gets a node of its full size, which the planner has written straight into its place.
Value inline_in_concat(Graph& graph, Value value) {
  std::vector<Value> parts = graph[value].operands;
  for (Value& part : parts) {
    const std::optional<float> number = is_view(graph[part].op) ? constant_at(graph, part) : std::nullopt;
    if (number) part = graph.add(Elementwise{.result = graph.type(part), .program = {{.constant = *number}}});
  }
  return parts == graph[value].operands ? kNoValue : graph.add(*graph[value].as<Concat>(), std::move(parts));
}

}  // namespace

// A float32 constant is made by the kernel that needs it, and so costs no launch of its own.
Value inline_constants(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  if (graph[value].as<Elementwise>() != nullptr) return inline_in_program(graph, value);
  return graph[value].as<Concat>() != nullptr ? inline_in_concat(graph, value) : kNoValue;
}

}  // namespace headrace::rules

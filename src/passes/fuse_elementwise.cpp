#include <algorithm>

#include "passes/rules.h"

namespace headrace::rules {
namespace {

bool gives_truth_value(Opcode opcode) {
  return opcode == Opcode::kNot || (opcode >= Opcode::kEqual && opcode <= Opcode::kOr);
}

// Storing the result and loading it again changes the last register by no more than a rounding instruction does.
bool stays_in_register(const Elementwise& op) {
  if (op.result.dtype == DType::kBool) return !op.program.empty() && gives_truth_value(op.program.back().opcode);
  if (op.domain == Domain::kDouble) return op.result.dtype == DType::kFloat64;
  return op.domain == Domain::kFloat ? is_compute_float(op.result.dtype) : op.result.dtype == DType::kInt64;
}

// Appends a program whose operands are in `registers`, and returns the register of its result.
uint8_t append(std::vector<Instruction>& program, size_t operand_count, const Elementwise& op,
               std::vector<uint8_t> registers) {
  for (Instruction instruction : op.program) {
    for (int i = 0; i < 3; ++i) {
      uint8_t& source = instruction.registers.at(i);
      source = i < arity(instruction.opcode) ? registers[source] : 0;
    }
    registers.push_back(static_cast<uint8_t>(operand_count + program.size()));
    program.push_back(instruction);
  }
  return registers.back();
}

// A kernel widens its operands as it loads them, so each reader of such a cast does better to read the narrow value.
bool only_widens(const Graph& graph, Value value) {
  const auto* op = graph[value].as<Elementwise>();
  return op != nullptr && op->program.empty() && op->result.dtype == DType::kFloat32 &&
         is_compute_float(graph.dtype(graph[value].operands.back()));
}

// The consumer with the producer's program inlined, if the two fit in one.
std::optional<Node> inlined(const Graph& graph, const Node& consumer, Value producer) {
  const auto& outer = std::get<Elementwise>(consumer.op);
  const auto* inner = graph[producer].as<Elementwise>();
  if (inner == nullptr || inner->domain != outer.domain || !stays_in_register(*inner)) return {};

  std::vector<Value> operands;
  const auto register_of = [&](Value operand) {
    if (std::ranges::count(operands, operand) == 0) operands.push_back(operand);
    return static_cast<uint8_t>(std::ranges::find(operands, operand) - operands.begin());
  };
  std::vector<uint8_t> outer_registers;
  std::vector<uint8_t> inner_registers;
  for (const Value operand : consumer.operands)
    outer_registers.push_back(operand == producer ? 0 : register_of(operand));
  for (const Value operand : graph[producer].operands) inner_registers.push_back(register_of(operand));

  Elementwise fused{.result = outer.result, .domain = outer.domain};
  uint8_t result = append(fused.program, operands.size(), *inner, inner_registers);
  // Rounding where the unfused ops would keeps casts and comparisons as they are in the host.
  if (const DType dtype = inner->result.dtype; dtype == DType::kFloat16 || dtype == DType::kBFloat16) {
    fused.program.push_back({dtype == DType::kFloat16 ? Opcode::kRoundToFloat16 : Opcode::kRoundToBFloat16, {result}});
    result = static_cast<uint8_t>(operands.size() + fused.program.size() - 1);
  }
  for (size_t i = 0; i < outer_registers.size(); ++i) {
    if (consumer.operands[i] == producer) outer_registers[i] = result;
  }
  result = append(fused.program, operands.size(), outer, outer_registers);
  if (operands.size() > Elementwise::kMaxOperands || fused.program.size() > Elementwise::kMaxInstructions ||
      result + 1U != operands.size() + fused.program.size()) {
    return {};
  }
  return Node{std::move(fused), std::move(operands), consumer.type};
}

}  // namespace

// A chain of elementwise ops becomes one program, wherever nothing else reads the values in between.
Value fuse_elementwise(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  if (graph[value].as<Elementwise>() == nullptr) return kNoValue;
  const std::vector<Value> producers = graph[value].operands;
  std::optional<Node> fused;
  for (const Value producer : producers) {
    const Node& consumer = fused ? *fused : graph[value];
    const bool is_shared = std::ranges::count(producers, producer) != rewriter.uses(producer);
    if ((is_shared && !only_widens(graph, producer)) || std::ranges::count(consumer.operands, producer) == 0) continue;
    if (std::optional<Node> longer = inlined(graph, consumer, producer)) fused = std::move(longer);
  }
  return fused ? graph.add(fused->op, fused->operands) : kNoValue;
}

}  // namespace headrace::rules

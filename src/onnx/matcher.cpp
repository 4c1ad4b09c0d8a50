#include "onnx/matcher.h"

#include <cmath>

namespace headrace::onnx {

Matcher::Matcher(Network& network)
    : network_(network), producers_(network.constants.size()), readers_(network.constants.size()) {
  for (const Slot slot : network.output_slots) ++readers_[slot];
  for (const NetworkNode& node : network.nodes) {
    for (const Slot slot : node.inputs) {
      if (slot != kNoSlot && node.op->name != "Shape") ++readers_[slot];
    }
  }
}

void Matcher::rewrite(std::span<const Rule> rules) && {
  for (NetworkNode& node : network_.nodes) {
    if (node.outputs.size() != 1) {
      nodes_.push_back(std::move(node));
      continue;
    }
    for (const Rule rule : rules) {
      std::optional<NetworkNode> fused = rule(*this, node);
      if (!fused) continue;
      fused->name = std::move(node.name);
      fused->outputs = std::move(node.outputs);
      node = std::move(*fused);
      break;
    }
    const NetworkNode& placed = nodes_.emplace_back(std::move(node));
    producers_[placed.outputs[0]] = &placed;
  }
  network_.nodes.assign(std::make_move_iterator(nodes_.begin()), std::make_move_iterator(nodes_.end()));
}

const NetworkNode* Matcher::producer(Slot slot, std::string_view op) const {
  const NetworkNode* node = slot == kNoSlot ? nullptr : producers_[slot];
  return node != nullptr && node->op->name == op ? node : nullptr;
}

const NetworkNode* Matcher::own_producer(Slot slot, std::string_view op, int32_t readers) const {
  return slot != kNoSlot && readers_[slot] <= readers ? producer(slot, op) : nullptr;
}

Tensor Matcher::constant(Slot slot) const { return slot == kNoSlot ? Tensor() : network_.constants[slot]; }

bool Matcher::is_number(Slot slot, double number) const {
  const Tensor x = constant(slot);
  return x && x.rank() == 0 && is_float(x.dtype()) && std::abs(host::number(x) - number) <= 2e-7 * std::abs(number);
}

std::optional<Dims> Matcher::integers(Slot slot) const {
  const Tensor x = constant(slot);
  if (!x || is_float(x.dtype()) || x.elements() > Dims::kCapacity) return {};
  const Tensor packed = host::packed(x, DType::kInt64);
  return Dims(std::span(packed.data<const int64_t>(), x.elements()));
}

Slot Matcher::beside_number(Slot slot, std::string_view op, double number) const {
  const NetworkNode* node = producer(slot, op);
  if (node == nullptr) return kNoSlot;
  if (is_number(node->input(1), number)) return node->input(0);
  return (op == "Add" || op == "Mul") && is_number(node->input(0), number) ? node->input(1) : kNoSlot;
}

Slot Matcher::add_constant(Tensor tensor) {
  producers_.push_back(nullptr);
  readers_.push_back(1);
  return network_.add_slot(std::move(tensor));
}

Slot Matcher::add(NetworkNode node) {
  const Slot slot = add_constant({});
  node.outputs = {slot};
  producers_[slot] = &nodes_.emplace_back(std::move(node));
  return slot;
}

NetworkNode make_node(std::string_view op, std::vector<Slot> inputs, std::vector<Attribute> attributes) {
  return {.op = find_operator(op), .inputs = std::move(inputs), .attributes = std::move(attributes)};
}

}  // namespace headrace::onnx

// Looks backwards from a node through a network that is being rewritten.
#pragma once

#include <deque>

#include "onnx/operator.h"

namespace headrace::onnx {

// Every question may be asked of kNoSlot, and then has no answer.
class Matcher {
 public:
  // Returns a node for the same outputs, if the rule matches.
  using Rule = std::optional<NetworkNode> (*)(Matcher&, const NetworkNode&);

  explicit Matcher(Network& network);
  // Offers each node to the rules, producers first, until one matches. Replaced producers are left for schedule().
  void rewrite(std::span<const Rule> rules) &&;

  // The node of that op whose only output the slot is.
  const NetworkNode* producer(Slot slot, std::string_view op) const;
  // Likewise, if no more than `readers` inputs read its elements: fusing it then leaves no work done twice.
  const NetworkNode* own_producer(Slot slot, std::string_view op, int32_t readers = 1) const;
  Tensor constant(Slot slot) const;
  // It is a float constant of rank 0, which broadcasts to nothing, and is this number but for rounding.
  bool is_number(Slot slot, double number) const;
  // The integers of a short constant.
  std::optional<Dims> integers(Slot slot) const;
  // x, where the slot is op(x, number), or op(number, x) for Add and Mul.
  Slot beside_number(Slot slot, std::string_view op, double number) const;

  Slot add_constant(Tensor tensor);
  // Adds a node, and returns its one output.
  Slot add(NetworkNode node);

 private:
  Network& network_;
  std::deque<NetworkNode> nodes_;
  std::vector<const NetworkNode*> producers_;
  std::vector<int32_t> readers_;
};

NetworkNode make_node(std::string_view op, std::vector<Slot> inputs, std::vector<Attribute> attributes = {});

}  // namespace headrace::onnx

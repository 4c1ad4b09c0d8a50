#include <fmt/core.h>

#include "onnx/operator.h"
#include "onnx/prepare.h"

namespace headrace::onnx {
namespace {

constexpr int32_t kNoNode = -1;

// The nodes that the outputs need, each after its inputs, which are visited by falling `depth`. It keeps a stack of its
// own, since a chain may be as long as the file.
std::vector<int32_t> needed_nodes(const Network& network, const std::vector<int32_t>& producer,
                                  const std::vector<int32_t>& depth) {
  enum class Mark : uint8_t { kNew, kOpen, kDone };
  std::vector<Mark> marks(network.nodes.size(), Mark::kNew);
  std::vector<std::pair<int32_t, bool>> stack;  // A node, and whether its inputs are done.
  const auto push_producers = [&](const std::vector<Slot>& slots) {
    const auto first = std::ssize(stack);
    for (size_t i = slots.size(); i-- > 0;) {
      if (slots[i] != kNoSlot && producer[slots[i]] != kNoNode) stack.emplace_back(producer[slots[i]], false);
    }
    std::stable_sort(stack.begin() + first, stack.end(),
                     [&](auto a, auto b) { return depth[a.first] < depth[b.first]; });
  };
  std::vector<int32_t> order;
  for (push_producers(network.output_slots); !stack.empty();) {
    const auto [node, is_ready] = stack.back();
    stack.pop_back();
    if (is_ready) {
      marks[node] = Mark::kDone;
      order.push_back(node);
    } else if (marks[node] == Mark::kOpen) {
      throw Error(fmt::format("The node \"{}\" depends on its own result.", printable(network.nodes[node].name)));
    } else if (marks[node] == Mark::kNew) {
      marks[node] = Mark::kOpen;
      stack.emplace_back(node, true);
      push_producers(network.nodes[node].inputs);
    }
  }
  return order;
}

void drop_unread_constants(Network& network) {
  std::vector<Tensor> kept(network.constants.size());
  for (const Slot slot : network.output_slots) kept[slot] = network.constants[slot];
  for (const NetworkNode& node : network.nodes) {
    for (const Slot slot : node.inputs) {
      if (slot != kNoSlot) kept[slot] = network.constants[slot];
    }
  }
  network.constants = std::move(kept);
}

}  // namespace

void schedule(Network& network) {
  std::vector<NetworkNode>& nodes = network.nodes;
  std::vector<int32_t> producer(network.constants.size(), kNoNode);
  for (int32_t node = 0; node < std::ssize(nodes); ++node) {
    for (const Slot slot : nodes[node].outputs) {
      if (slot != kNoSlot) producer[slot] = node;
    }
  }
  std::vector<int32_t> depth(nodes.size());
  for (const int32_t node : needed_nodes(network, producer, depth)) {
    for (const Slot slot : nodes[node].inputs) {
      if (slot != kNoSlot && producer[slot] != kNoNode) depth[node] = std::max(depth[node], depth[producer[slot]] + 1);
    }
  }
  // A node that reads only a shape goes right after its producer, so that it keeps no elements alive.
  std::vector<int32_t> order = needed_nodes(network, producer, depth);
  std::vector<int32_t> place(nodes.size());
  for (int32_t i = 0; i < std::ssize(order); ++i) {
    const NetworkNode& node = nodes[order[i]];
    const bool reads_shape = (node.op->name == "Shape" || node.op->name == "Size") && node.inputs.size() == 1;
    const int32_t source = reads_shape && node.inputs[0] != kNoSlot ? producer[node.inputs[0]] : kNoNode;
    place[order[i]] = source == kNoNode ? i : place[source];
  }
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return place[a] < place[b]; });
  std::vector<NetworkNode> ordered;
  ordered.reserve(order.size());
  for (const int32_t node : order) ordered.push_back(std::move(nodes[node]));
  nodes = std::move(ordered);
  drop_unread_constants(network);
}

}  // namespace headrace::onnx

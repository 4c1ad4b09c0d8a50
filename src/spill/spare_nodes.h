// Keeps the nodes that leave a map or set for its next insertions, so that a steady allocator calls no malloc.
#pragma once

#include <utility>
#include <vector>

namespace headrace::spill {

template <class Container>
class SpareNodes {
 public:
  using Node = typename Container::node_type;

  void keep(Node node) {
    if (nodes_.size() < kMostNodes) nodes_.push_back(std::move(node));
  }

  void insert(Container& container, typename Container::value_type value) {
    if (nodes_.empty()) {
      container.insert(std::move(value));
      return;
    }
    Node& node = nodes_.back();
    if constexpr (requires { node.key(); }) {
      node.key() = value.first;
      node.mapped() = std::move(value.second);
    } else {
      node.value() = std::move(value);
    }
    container.insert(std::move(node));
    nodes_.pop_back();
  }

 private:
  static constexpr size_t kMostNodes = 64;
  std::vector<Node> nodes_;
};

}  // namespace headrace::spill

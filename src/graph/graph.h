// A pure dataflow graph with concrete sizes. Nodes are in an order in which they can run.
#pragma once

#include <string>
#include <vector>

#include "ops/op.h"

namespace headrace {

// A node's position, which also names its result.
using Value = int32_t;
// An optional operand that is left out.
constexpr Value kNoValue = -1;

struct Node {
  Op op;
  std::vector<Value> operands;
  TensorType type;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
};

// A result, and the dense strides with which the caller wants it written.
struct Output {
  Value value = kNoValue;
  Strides strides;
  // A training graph runs in phases: the forward pass is 0, and each later one ends with a bucket of gradients.
  int32_t phase = 0;
};

class Graph {
 public:
  // Applies the op's shape rule, so it throws ShapeError and leaves the graph as it was on bad operands.
  Value add(Op op, std::vector<Value> operands = {});
  // Inputs and numbers are numbered in the order in which they are added.
  Value add_input(Layout layout, bool stable = false);
  Value add_number(DType dtype);
  void add_output(Value value);  // Row-major.
  void add_output(Value value, Strides strides, int32_t phase = 0);

  // The reference lasts until the next node is added.
  const Node& operator[](Value value) const { return nodes_[value]; }
  const TensorType& type(Value value) const { return nodes_[value].type; }
  const Shape& shape(Value value) const { return nodes_[value].type.shape; }
  DType dtype(Value value) const { return nodes_[value].type.dtype; }
  Value size() const { return static_cast<Value>(nodes_.size()); }
  const std::vector<Output>& outputs() const { return outputs_; }
  int64_t input_count() const { return input_count_; }
  const std::vector<DType>& number_dtypes() const { return number_dtypes_; }

  // No nodes or outputs, but the same numbering of inputs and numbers: the start of a rewritten graph.
  Graph empty_like() const;
  // Equal exactly when two graphs have the same structure, sizes and attributes.
  std::string key() const;

 private:
  friend class Rewriter;

  std::vector<Node> nodes_;
  std::vector<Output> outputs_;
  int64_t input_count_ = 0;
  std::vector<DType> number_dtypes_;
};

// One line for each node.
std::string to_string(const Graph& graph);
// Throws InternalError unless operands come before their users and every type follows from its op's rule.
void check_graph(const Graph& graph);

}  // namespace headrace

// The gradient rule of each op.
#pragma once

#include "graph/graph.h"

namespace headrace::gradients {

// One node on the way back. A rule reads `dy`, adds nodes to the graph, and fills in `gradients`.
struct Visit {
  Graph& graph;
  Value value;
  std::vector<Value> operands;
  Value dy;                      // Of the node's shape, in any float dtype.
  std::vector<bool> wanted;      // For each operand.
  std::vector<Value> gradients;  // Likewise, each of its operand's shape, in any float dtype.

  Shape shape_of(size_t position) const { return graph.shape(operands[position]); }
  // `dy` in the node's own dtype.
  Value typed_dy() const;
};

// Whether the node can give a gradient to the operand in this position.
bool has_rule(const Graph& graph, Value value, size_t position);
void apply_rule(Visit& visit);

// What `value` was before it was cast from float32, in its own shape. Otherwise `value`.
Value before_narrowing(Graph& graph, Value value);
// The dtype that `value`'s gradient ends up in, and so is best summed in: float32 for a weight that autocast narrowed.
DType gradient_dtype(const Graph& graph, Value value);
// The gradient of a slice, with zeros around it to fill `shape`.
Value unsliced(Graph& graph, Value dy, const Slice& slice, const Shape& shape);

// The rules of layer_rules.cpp.
void apply_rule(const Linear& op, Visit& visit);
void apply_rule(const MatMul& op, Visit& visit);
void apply_rule(const Conv2d& op, Visit& visit);
void apply_rule(const ResizeNearest& op, Visit& visit);
void apply_rule(const Pool2d& op, Visit& visit);
void apply_rule(const GroupNorm& op, Visit& visit);
void apply_rule(const LayerNorm& op, Visit& visit);
void apply_rule(const Attention& op, Visit& visit);

}  // namespace headrace::gradients

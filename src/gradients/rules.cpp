// The rules of views, elementwise ops and reductions, and the choice among all rules.
#include "gradients/rules.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.h"
#include "gradients/slopes.h"
#include "graph/build.h"
#include "graph/layers.h"
#include "graph/view_chain.h"

namespace headrace::gradients {
namespace {

using build::Term;

// A gather's gradient is a product with a matrix of this many zeros and ones, at most.
constexpr int64_t kMostSelectors = int64_t{1} << 26;

Value narrowed_source(const Graph& graph, Value value) {
  const Node& node = graph[value];
  const auto* op = node.as<Elementwise>();
  const bool narrows = op != nullptr && op->program.empty() && graph.dtype(node.operands.back()) == DType::kFloat32;
  return narrows ? node.operands.back() : kNoValue;
}

// Sums over the axes on which `shape`, of the same rank, has a size of 1.
Value summed_to(Graph& graph, Value x, const Shape& shape, DType dtype) {
  // The order before a permute is likely the one in memory, in which the sum may run down columns.
  if (const auto* permute = graph[x].as<Permute>()) {
    const Axes order = permute->order;
    const Value sum = summed_to(graph, graph[x].operands[0], permuted(shape, inverse_axes(order)), dtype);
    return build::permute(graph, sum, order);
  }
  const Shape full = graph.shape(x);
  Axes axes;
  for (size_t axis = 0; axis < full.size(); ++axis) {
    if (full[axis] != shape[axis]) axes.push_back(static_cast<int64_t>(axis));
  }
  if (axes.empty()) return x;
  const int64_t rows = element_count({full.begin() + axes.front(), full.begin() + axes.back() + 1});
  const int64_t width = element_count({full.begin() + axes.back() + 1, full.end()});
  if (width == 1 || rows * element_count(shape) != element_count(full)) {
    return build::reshape(graph, build::reduce(graph, x, axes, Reduce::Kind::kSum), shape);
  }
  const Value columns = build::reshape(graph, x, {element_count(shape) / width, rows, width});
  return build::reshape(graph, graph.add(ColumnSums{.dtype = dtype}, {columns}), shape);
}

void apply_rule(const Reshape& /*op*/, Visit& visit) {
  visit.gradients[0] = build::reshape(visit.graph, visit.dy, visit.shape_of(0));
}

void apply_rule(const Permute& op, Visit& visit) {
  visit.gradients[0] = build::permute(visit.graph, visit.dy, inverse_axes(op.order));
}

void apply_rule(const Slice& op, Visit& visit) {
  visit.gradients[0] = unsliced(visit.graph, visit.dy, op, visit.shape_of(0));
}

void apply_rule(const Broadcast& op, Visit& visit) {
  Shape shape = visit.shape_of(0);
  shape.insert(shape.begin(), op.shape.size() - shape.size(), 1);
  const Value sum = summed_to(visit.graph, visit.typed_dy(), shape, gradient_dtype(visit.graph, visit.operands[0]));
  visit.gradients[0] = build::reshape(visit.graph, sum, visit.shape_of(0));
}

void apply_rule(const Copy& /*op*/, Visit& visit) { visit.gradients[0] = visit.dy; }

void apply_rule(const Concat& op, Visit& visit) {
  int64_t start = 0;
  for (size_t i = 0; i < visit.operands.size(); ++i) {
    const int64_t length = visit.shape_of(i)[op.axis];
    if (visit.wanted[i]) visit.gradients[i] = build::slice(visit.graph, visit.dy, op.axis, start, length);
    start += length;
  }
}

void apply_rule(const Pad& op, Visit& visit) {
  const Shape shape = visit.shape_of(0);
  Value dx = visit.dy;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    dx = build::slice(visit.graph, dx, axis, op.before[axis], shape[axis]);
  }
  visit.gradients[0] = dx;
}

void apply_rule(const Gather& /*op*/, Visit& visit) {
  Graph& graph = visit.graph;
  const int64_t entries = visit.shape_of(Gather::kTable)[0];
  const Value entry = build::reshape(graph, graph.add(Iota{.length = entries}), {entries, 1});
  const Value is_picked = build::apply(graph, Opcode::kEqual, {entry, visit.operands[Gather::kIndices]}, DType::kBool);
  const Value selectors = build::cast(graph, is_picked, graph.dtype(visit.value));
  visit.gradients[Gather::kTable] = build::matmul(graph, selectors, visit.typed_dy(), false);
}

void apply_rule(const Elementwise& op, Visit& visit) {
  const std::vector<Value>& operands = visit.operands;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!visit.wanted[i]) continue;
    const Opcode opcode = op.program.empty() ? Opcode::kAdd : op.program[0].opcode;
    if (opcode == Opcode::kAdd) {
      visit.gradients[i] = visit.dy;
      continue;
    }
    visit.gradients[i] = build::formula(
        visit.graph, visit.graph.dtype(operands[i]),
        [&](Term dy, Term a, Term b) { return through(opcode, i, dy, a, b); }, visit.dy, operands[0],
        operands.size() > 1 ? operands[1] : kNoValue);
  }
}

void apply_rule(const Softmax& /*op*/, Visit& visit) {
  Graph& graph = visit.graph;
  const Value terms = build::apply(graph, Opcode::kMul, {visit.dy, visit.value}, DType::kFloat32);
  const Value total =
      build::reshape(graph, build::reduce(graph, terms, {1}, Reduce::Kind::kSum), {visit.shape_of(0)[0], 1});
  visit.gradients[0] = build::formula(
      graph, graph.dtype(visit.value), [](Term dy, Term y, Term common) { return (dy - common) * y; }, visit.dy,
      visit.value, total);
}

void apply_rule(const Reduce& op, Visit& visit) {
  Graph& graph = visit.graph;
  const Shape shape = visit.shape_of(0);
  Value dy = visit.dy;
  if (op.kind == Reduce::Kind::kMean) {
    dy = build::formula(
        graph, graph.dtype(dy), [&](Term total) { return total / number(total, static_cast<float>(shape[2])); }, dy);
  }
  visit.gradients[0] = build::broadcast(graph, build::reshape(graph, dy, {shape[0], shape[1], 1}), shape);
}

}  // namespace

Value Visit::typed_dy() const { return build::cast(graph, dy, graph.dtype(value)); }

bool has_rule(const Graph& graph, Value value, size_t position) {
  const Node& node = graph[value];
  if (!is_compute_float(node.type.dtype) || !is_compute_float(graph.dtype(node.operands[position]))) return false;
  if (const auto* op = node.as<Elementwise>()) return op->program.size() <= 1 && op->domain == Domain::kFloat;
  if (const auto* op = node.as<Conv2d>()) {
    return op->groups == 1 && op->frame_taps == 1 && node.operands[Conv2d::kResidual] == kNoValue;
  }
  if (const auto* op = node.as<LayerNorm>()) return !op->unit_length;
  if (const auto* op = node.as<Reduce>()) return op->kind == Reduce::Kind::kSum || op->kind == Reduce::Kind::kMean;
  if (const auto* op = node.as<Pool2d>()) {
    return op->kind == Pool2d::Kind::kMean && op->window == op->stride && op->pad == Size2d{0, 0};
  }
  if (node.as<Gather>() != nullptr) return graph.shape(node.operands[0])[0] * node.type.shape[0] <= kMostSelectors;
  if (node.as<Attention>() != nullptr) return position != Attention::kMask;
  return std::visit(
      [](const auto& op) {
        return requires(Visit & visit) { apply_rule(op, visit); };
      },
      node.op);
}

void apply_rule(Visit& visit) {
  visit.gradients.assign(visit.operands.size(), kNoValue);
  std::visit(
      [&](const auto& op) {
        if constexpr (requires { apply_rule(op, visit); }) {
          apply_rule(op, visit);
        } else {
          throw InternalError(fmt::format("{} has no gradient rule.", op.kName));
        }
      },
      Op(visit.graph[visit.value].op));  // A copy, since adding nodes moves the original.
}

Value before_narrowing(Graph& graph, Value value) {
  const ViewChain chain(graph, value);
  const Value wide = narrowed_source(graph, chain.source);
  return wide == kNoValue ? value : chain.forward(graph, wide);
}

DType gradient_dtype(const Graph& graph, Value value) {
  return narrowed_source(graph, ViewChain(graph, value).source) == kNoValue ? graph.dtype(value) : DType::kFloat32;
}

Value unsliced(Graph& graph, Value dy, const Slice& slice, const Shape& shape) {
  const auto padded = [&](Value x, int64_t axis, int64_t before, int64_t after) {
    Pad pad{.before = Shape(graph.type(x).rank(), 0), .after = Shape(graph.type(x).rank(), 0)};
    pad.before[axis] = before;
    pad.after[axis] = after;
    return before + after == 0 ? x : graph.add(std::move(pad), {x});
  };
  const int64_t room = shape[slice.axis] - slice.start;
  if (slice.step > 1 && slice.length > 1) {
    const int64_t outer = element_count({shape.begin(), shape.begin() + slice.axis + 1}) / shape[slice.axis];
    const int64_t inner = element_count({shape.begin() + slice.axis + 1, shape.end()});
    Shape spread = shape;
    spread[slice.axis] = slice.length * slice.step;
    dy = padded(build::reshape(graph, dy, {outer, slice.length, 1, inner}), 2, 0, slice.step - 1);
    dy = build::slice(graph, build::reshape(graph, dy, spread), slice.axis, 0, std::min(spread[slice.axis], room));
  }
  return padded(dy, slice.axis, slice.start, room - graph.shape(dy)[slice.axis]);
}

}  // namespace headrace::gradients

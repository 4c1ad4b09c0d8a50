// Finds the rotary embeddings that models spell out on the even and odd elements of each head.
#include <algorithm>

#include "graph/build.h"
#include "passes/matching.h"
#include "passes/rules.h"

namespace headrace::rules {
namespace {

// The value that has the same numbers in the same order, before any reshape or widening.
Value bare(const Graph& graph, Value value) {
  while (true) {
    const Value narrow = graph.dtype(value) == DType::kFloat32 ? cast_source(graph, value) : kNoValue;
    const bool widens = narrow != kNoValue && is_compute_float(graph.dtype(narrow));
    if (!widens && graph[value].as<Reshape>() == nullptr) return value;
    value = graph[value].operands[0];
  }
}

// The operands of a node that is this one instruction on floats, before any reshape or rounding.
std::optional<std::array<Value, 2>> operands_of(const Graph& graph, Value value, Opcode opcode) {
  value = bare(graph, value);
  if (const Value wide = cast_source(graph, value); wide != kNoValue && is_compute_float(graph.dtype(value))) {
    value = bare(graph, wide);
  }
  const Node& node = graph[value];
  const auto* op = node.as<Elementwise>();
  if (op == nullptr || op->domain != Domain::kFloat || !is_compute_float(node.type.dtype) || op->program.size() != 1 ||
      op->program[0].opcode != opcode) {
    return {};
  }
  const auto& registers = op->program[0].registers;
  return std::array{node.operands[registers[0]], arity(opcode) > 1 ? node.operands[registers[1]] : kNoValue};
}

// The bare value whose even (0) or odd (1) elements these are.
Value whole_of(const Graph& graph, Value half, int64_t parity) {
  const Node& node = graph[bare(graph, half)];
  const auto* slice = node.as<Slice>();
  if (slice == nullptr || slice->start != parity) return kNoValue;
  const Shape& shape = graph.shape(node.operands[0]);
  const bool alternates = slice->axis + 1 == std::ssize(shape) && 2 * slice->length == shape.back() &&
                          (slice->step == 2 || slice->length == 1);
  return alternates ? bare(graph, node.operands[0]) : kNoValue;
}

// Two values whose elements a concatenation takes in turn.
std::optional<std::array<Value, 2>> interleaved_at(const Graph& graph, Value value) {
  const Node& node = graph[value];
  const auto* concat = node.as<Concat>();
  if (concat == nullptr || concat->axis + 1 != std::ssize(node.type.shape) || node.type.shape.back() != 2 ||
      node.operands.size() != 2) {
    return {};
  }
  return std::array{node.operands[0], node.operands[1]};
}

// factor * table, of the shape [batch, tokens, heads, size], where all heads have the same table.
struct Term {
  Value factor;
  Value table;  // Not yet broadcast.
  Shape shape;
};

std::optional<Term> term_at(const Graph& graph, Value value) {
  const auto operands = operands_of(graph, value, Opcode::kMul);
  for (size_t side = 0; operands && side < 2; ++side) {
    const Node& spread = graph[(*operands)[side]];
    if (spread.as<Broadcast>() == nullptr || spread.type.rank() != 4 || !is_compute_float(spread.type.dtype)) continue;
    const Shape& small = graph.shape(spread.operands[0]);
    const Shape& shape = spread.type.shape;
    if (small.size() >= 3 && std::equal(small.end() - 3, small.end(), Shape{shape[1], 1, shape[3]}.begin())) {
      return Term{(*operands)[1 - side], spread.operands[0], shape};
    }
  }
  return {};
}

// The terms of a sum or a difference.
std::optional<std::array<Term, 2>> terms_at(const Graph& graph, Value value, Opcode opcode) {
  const auto operands = operands_of(graph, value, opcode);
  if (!operands) return {};
  const std::optional<Term> first = term_at(graph, (*operands)[0]);
  const std::optional<Term> second = term_at(graph, (*operands)[1]);
  if (!first || !second || first->shape != second->shape) return {};
  return std::array{*first, *second};
}

// Float32 [batch or 1, tokens, size].
Value table_of(Graph& graph, const Term& term) {
  const int64_t batch = graph.type(term.table).elements() / (term.shape[1] * term.shape[3]);
  return build::cast(graph, build::reshape(graph, term.table, {batch, term.shape[1], term.shape[3]}), DType::kFloat32);
}

Value interleave(Graph& graph, Value even, Value odd) {
  const Shape shape = broadcast_shapes(graph.shape(even), graph.shape(odd));
  std::vector<Value> halves;
  for (const Value half : {even, odd}) {
    halves.push_back(build::reshape(graph, build::broadcast(graph, half, shape), {shape[0], shape[1], shape[2], 1}));
  }
  return build::reshape(graph, build::concat(graph, halves, 3), {shape[0], shape[1], 2 * shape[2]});
}

Value negated(Graph& graph, Value x) { return build::apply(graph, Opcode::kNeg, {x}, DType::kFloat32); }

struct Rotation {
  Value x;  // Bare.
  Shape shape;
  Value own, other;
};

// even * a - odd * b, and even * c + odd * d, in turn
std::optional<Rotation> rotation_by_halves(Graph& graph, Value value) {
  const Value wide = cast_source(graph, value);
  const auto halves = interleaved_at(graph, wide == kNoValue ? value : bare(graph, wide));
  if (!halves) return {};
  const auto even = terms_at(graph, (*halves)[0], Opcode::kSub);
  auto odd = terms_at(graph, (*halves)[1], Opcode::kAdd);
  if (!even || !odd || (*even)[0].shape != (*odd)[0].shape) return {};
  const auto& [a, b] = *even;
  auto& [c, d] = *odd;
  const Value x = whole_of(graph, a.factor, 0);
  if (whole_of(graph, c.factor, 0) != x) std::swap(c, d);
  if (x == kNoValue || whole_of(graph, b.factor, 1) != x || whole_of(graph, c.factor, 0) != x ||
      whole_of(graph, d.factor, 1) != x) {
    return {};
  }
  Shape shape = a.shape;
  shape[3] *= 2;
  return Rotation{x, shape, interleave(graph, table_of(graph, a), table_of(graph, d)),
                  interleave(graph, negated(graph, table_of(graph, b)), table_of(graph, c))};
}

// x * a + (-odd and even, in turn) * b
std::optional<Rotation> rotation_of_whole(Graph& graph, Value value) {
  const auto terms = terms_at(graph, value, Opcode::kAdd);
  for (size_t side = 0; terms && side < 2; ++side) {
    const Term& own = (*terms)[side];
    const Term& other = (*terms)[1 - side];
    const Value x = bare(graph, own.factor);
    const auto halves = interleaved_at(graph, bare(graph, other.factor));
    const auto odd = halves ? operands_of(graph, (*halves)[0], Opcode::kNeg) : std::nullopt;
    if (!halves || !odd || own.shape[3] % 2 != 0) continue;
    if (whole_of(graph, (*odd)[0], 1) != x || whole_of(graph, (*halves)[1], 0) != x) continue;
    const Value table = table_of(graph, other);
    const auto half = [&](int64_t parity) { return build::slice(graph, table, 2, parity, own.shape[3] / 2, 2); };
    return Rotation{x, own.shape, table_of(graph, own), interleave(graph, negated(graph, half(0)), half(1))};
  }
  return {};
}

// The RMS norm that only a rotation of `x` reads, if it spans one head or all.
Value fusable_norm(Rewriter& rewriter, Value x) {
  const Graph& graph = rewriter.graph();
  const ViewChain chain(graph, x);
  const Node& node = graph[chain.source];
  const auto* norm = node.as<LayerNorm>();
  if (norm == nullptr || norm->centered || norm->unit_length || norm->activation != Activation::kNone ||
      node.operands[LayerNorm::kBias] != kNoValue || bare(graph, x) != chain.source || !is_private(rewriter, chain)) {
    return kNoValue;
  }
  const Value weight = node.operands[LayerNorm::kWeight];
  const Shape& shape = graph.shape(x);
  const bool spans_heads = node.type.shape[1] == shape[3] || node.type.shape[1] == shape[2] * shape[3];
  return spans_heads && (weight == kNoValue || graph.dtype(weight) == node.type.dtype) ? chain.source : kNoValue;
}

Value rotate(Rewriter& rewriter, Value x, Value own, Value other) {
  Graph& graph = rewriter.graph();
  const Value norm = fusable_norm(rewriter, x);
  if (norm == kNoValue) return graph.add(Rotary{}, {x, own, other, kNoValue});
  const Node node = graph[norm];
  const Shape shape = graph.shape(x);
  const Value raw = build::reshape(graph, node.operands[LayerNorm::kX], shape);
  return graph.add(Rotary{.norm_heads = node.type.shape[1] / shape[3], .epsilon = node.as<LayerNorm>()->epsilon},
                   {raw, own, other, node.operands[LayerNorm::kWeight]});
}

}  // namespace

// It comes before merge_twins, which leaves one pair of tables for all of a model's blocks.
void find_rotations(Rewriter& rewriter, const Capabilities& capabilities) {
  if (capabilities.has_kernel == nullptr) return;
  Graph& graph = rewriter.graph();
  for (const Value value : rewriter.order()) {
    if (rewriter.uses(value) == 0 || size_bytes(graph.dtype(value)) != 2 || is_view(graph[value].op)) continue;
    rewriter.visit(value);
    std::optional<Rotation> found = rotation_by_halves(graph, value);
    if (!found) found = rotation_of_whole(graph, value);
    if (!found || graph.dtype(found->x) != graph.dtype(value)) continue;
    const std::vector operands{build::reshape(graph, found->x, found->shape), found->own, found->other, kNoValue};
    if (!has_kernel(graph, Rotary{}, operands, capabilities)) continue;
    rewriter.replace(value, build::reshape(graph, graph.add(Rotary{}, operands), Shape(graph.shape(value))));
  }
}

// rotation(RMS norm) -> one op. Where a prompt's and a picture's tokens are normalised apart and then joined, each part
// is rotated apart.
Value fuse_norm_into_rotation(Rewriter& rewriter, Value value) {
  Graph& graph = rewriter.graph();
  const auto* op = graph[value].as<Rotary>();
  if (op == nullptr || op->norm_heads != 0) return kNoValue;
  const Value x = graph[value].operands[Rotary::kX];
  const Value own = graph[value].operands[Rotary::kOwn];
  const Value other = graph[value].operands[Rotary::kOther];
  if (fusable_norm(rewriter, x) != kNoValue) return rotate(rewriter, x, own, other);

  const auto* concat = graph[x].as<Concat>();
  std::vector<Value> parts = graph[x].operands;
  if (concat == nullptr || concat->axis != 1 || rewriter.uses(x) != 1 ||
      std::ranges::all_of(parts, [&](Value part) { return fusable_norm(rewriter, part) == kNoValue; })) {
    return kNoValue;
  }
  int64_t first = 0;
  for (Value& part : parts) {
    const int64_t tokens = graph.shape(part)[1];
    const Value own_part = build::slice(graph, own, 1, first, tokens);
    part = rotate(rewriter, part, own_part, build::slice(graph, other, 1, first, tokens));
    first += tokens;
  }
  return build::concat(graph, parts, 1);
}

}  // namespace headrace::rules

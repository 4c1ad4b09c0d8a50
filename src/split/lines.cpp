#include "split/lines.h"

#include <algorithm>
#include <numeric>

#include "split/rules.h"

namespace headrace::split {
namespace {

// The longest axis but the last, which kernels want in one piece.
Lines any_lines(const Shape& shape) {
  if (shape.empty()) return {};
  return lines_along(shape, std::max_element(shape.begin(), shape.end() - 1) - shape.begin());
}

// The lines of a node's result that come from these lines of one of its operands.
std::optional<Lines> follow(const Graph& graph, Value value, Value operand, Lines lines) {
  const Node& node = graph[value];
  const Shape& shape = node.type.shape;
  if (node.as<Reshape>() != nullptr) {
    lines.all = reshaped(lines.all, graph.shape(operand), shape);
    if (lines.all.is_whole()) return {};
    lines.count = std::gcd(lines.count, lines.all.end);
  } else if (const auto* permute = node.as<Permute>()) {
    lines.all.axis = inverse_axes(permute->order)[lines.all.axis];
  } else if (node.as<Broadcast>() != nullptr) {
    lines.all.axis += std::ssize(shape) - std::ssize(graph.shape(operand));
  } else if (lines.all.axis >= std::ssize(shape)) {
    return {};
  } else if (shape[lines.all.axis] != graph.shape(operand)[lines.all.axis]) {
    lines = {lines_along(shape, lines.all.axis).all, shape[lines.all.axis], true};
  }
  if (lines.count == 1 || piece_of(graph, value, lines.all).computed.is_whole()) return {};
  return lines;
}

Lines lines_of(const Graph& graph, Value value, const std::vector<Lines>& known) {
  const Node& node = graph[value];
  const Shape& shape = node.type.shape;
  if (node.as<Conv1d>() != nullptr) return {lines_along(shape, 1).all, shape[1], shape[1] > 1};
  if (node.as<Conv2d>() != nullptr || node.as<Pool2d>() != nullptr || node.as<ResizeNearest>() != nullptr ||
      node.as<Attention>() != nullptr) {
    // A one-dimensional convolution has a height of 1.
    const bool by_width = shape[1] == 1 && node.as<Attention>() == nullptr;
    Lines lines = lines_along(shape, by_width ? 2 : 1);
    lines.firm = lines.count > 1;
    return lines;
  }
  for (const Value operand : node.operands) {
    if (operand == kNoValue || !known[operand].firm) continue;
    if (const std::optional<Lines> lines = follow(graph, value, operand, known[operand])) return *lines;
  }
  // Batches that were flattened into rows keep their runs, or the way back would round each strip up to whole batches.
  if (const Value first = node.operands.empty() ? kNoValue : node.operands[0]; first != kNoValue) {
    const std::optional<Lines> lines =
        known[first].count > 1 ? follow(graph, value, first, known[first]) : std::nullopt;
    if (lines && !lines->firm && lines->all.repeats > 1) return *lines;
  }
  return any_lines(shape);
}

}  // namespace

std::vector<Cut> Lines::strips(int64_t most) const {
  if (most == 1 || count == 1) return {Cut{}};
  const int64_t step = ceil_div(count, most) * (all.end / count);
  std::vector<Cut> cuts;
  for (int64_t begin = 0; begin < all.end; begin += step) {
    cuts.push_back({all.axis, all.repeats, begin, std::min(begin + step, all.end)});
  }
  return cuts;
}

Lines lines_along(const Shape& shape, int64_t axis) { return {{axis, 1, 0, shape[axis]}, shape[axis]}; }

std::vector<Lines> find_lines(const Graph& graph) {
  std::vector<Lines> lines;
  lines.reserve(graph.size());
  for (Value value = 0; value < graph.size(); ++value) lines.push_back(lines_of(graph, value, lines));
  return lines;
}

}  // namespace headrace::split

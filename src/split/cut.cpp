#include "split/cut.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "graph/build.h"

namespace headrace::split {
namespace {

int64_t elements_after(const Shape& shape, int64_t axis) {
  return std::accumulate(shape.begin() + axis + 1, shape.end(), int64_t{1}, std::multiplies());
}

// Gives the runs an axis of their own, just before the cut one.
Value unfold_runs(Graph& graph, Value x, const Cut& cut) {
  Shape shape = graph.shape(x);
  shape[cut.axis] /= cut.repeats;
  shape.insert(shape.begin() + cut.axis, cut.repeats);
  return build::reshape(graph, x, shape);
}

Value fold_runs(Graph& graph, Value x, const Cut& cut) {
  Shape shape = graph.shape(x);
  shape[cut.axis + 1] *= cut.repeats;
  shape.erase(shape.begin() + cut.axis);
  return build::reshape(graph, x, shape);
}

}  // namespace

Shape Cut::shape_in(Shape whole) const {
  if (!is_whole()) whole[axis] = repeats * length();
  return whole;
}

Cut hull(const Cut& a, const Cut& b) {
  return a.is_parallel_to(b) ? Cut{a.axis, a.repeats, std::min(a.begin, b.begin), std::max(a.end, b.end)} : Cut{};
}

Cut reshaped(const Cut& cut, const Shape& from, const Shape& to) {
  if (cut.is_whole()) return {};
  const int64_t from_line = elements_after(from, cut.axis);
  int64_t repeats = element_count(from) / (from[cut.axis] * from_line) * cut.repeats;
  for (int64_t axis = 0; axis < std::ssize(to); ++axis) {
    if (repeats % to[axis] == 0) {
      repeats /= to[axis];
      continue;
    }
    if (to[axis] % repeats != 0 || (repeats > 1 && to.size() == kMaxRank)) break;
    const int64_t to_line = elements_after(to, axis);
    const int64_t grain = std::lcm(from_line, to_line);
    return {axis, repeats, cut.begin * from_line / grain * grain / to_line,
            round_up(cut.end * from_line, grain) / to_line};
  }
  return {};
}

Value take(Graph& graph, Value part, const Cut& have, const Cut& wanted) {
  if (have == wanted) return part;
  const int64_t start = wanted.begin - have.begin;
  if (wanted.repeats == 1) return build::slice(graph, part, wanted.axis, start, wanted.length());
  const Value runs = unfold_runs(graph, part, wanted);
  return fold_runs(graph, build::slice(graph, runs, wanted.axis + 1, start, wanted.length()), wanted);
}

Value join(Graph& graph, std::vector<Value> parts, const Cut& cut) {
  if (cut.repeats == 1) return build::concat(graph, parts, cut.axis);
  for (Value& part : parts) part = unfold_runs(graph, part, cut);
  return fold_runs(graph, build::concat(graph, parts, cut.axis + 1), cut);
}

}  // namespace headrace::split

#include "plan/layouts.h"

#include <algorithm>

#include "plan/order.h"
#include "plan/wishes.h"

namespace headrace {
namespace {

class LayoutChooser {
 public:
  explicit LayoutChooser(const Graph& graph) : result_{graph.empty_like()} { result_.sites.reserve(graph.size()); }

  // `wish` is followed where the operands' layouts give no answer.
  Value add(Op op, std::vector<Value> operands, const std::optional<Strides>& wish = {}) {
    if (is_view(op)) return add_view(std::move(op), operands[0], wish);
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i] != kNoValue && needs_rows(op, i) && !layout(operands[i]).has_rows()) {
        operands[i] = row_major_copy(operands[i]);
      }
    }
    const Value value = result_.graph.add(std::move(op), std::move(operands));
    result_.sites.push_back({value, 0, result_layout(result_.graph[value])});
    if (wish && is_stack(result_.graph[value])) result_.sites[value].layout.strides = *wish;
    return value;
  }

  void note_asked_copy(Value value) { result_.asked_copies.push_back(value); }
  void add_output(Value x, const Output& output) {
    result_.graph.add_output(copy(x, output.strides), output.strides, output.phase);
  }
  void end_phase() { result_.phase_ends.push_back(result_.graph.size()); }
  LaidOutGraph finish() && { return std::move(result_); }

 private:
  const Layout& layout(Value value) const { return result_.sites[value].layout; }

  Value copy(Value x, Strides strides) {
    const Value value = add(Copy{}, {x});
    result_.sites[value].layout.strides = std::move(strides);
    return value;
  }

  Value row_major_copy(Value x) {
    row_major_copies_.resize(result_.graph.size(), kNoValue);
    if (row_major_copies_[x] == kNoValue) row_major_copies_[x] = copy(x, row_major_strides(layout(x).shape));
    return row_major_copies_[x];
  }

  // A concatenation whose parts' strides say nothing of where its axis belongs.
  bool is_stack(const Node& node) const {
    const auto* concat = node.as<Concat>();
    return concat != nullptr &&
           std::ranges::any_of(node.operands, [&](Value part) { return layout(part).shape[concat->axis] == 1; });
  }

  Value add_view(Op op, Value x, const std::optional<Strides>& wish) {
    std::optional<Site> site = view_site(op, result_.sites[x]);
    if (!site) {
      const auto strides = wish ? reshape_strides(std::get<Reshape>(op).shape, *wish, layout(x).shape) : std::nullopt;
      const bool is_own = strides && *strides != row_major_strides(layout(x).shape);
      return add_view(std::move(op), is_own ? copy(x, *strides) : row_major_copy(x), {});
    }
    result_.sites.push_back(std::move(*site));
    return result_.graph.add(std::move(op), {x});
  }

  // Ops that take any strides follow their largest operand, so channels-last images stay so. Among equals a computed
  // one leads, since the caller's layout says less about what the next kernel wants.
  Layout result_layout(const Node& node) const {
    if (const auto* input = node.as<Input>()) return input->layout;
    Layout result = Layout::row_major(node.type);
    if (writes_rows(node.op)) return result;
    std::pair<int64_t, bool> best{0, false};
    for (const Value operand : node.operands) {
      const Layout& candidate = layout(operand);
      if (candidate.rank() != result.rank()) continue;
      int64_t distinct_elements = 1;
      for (size_t axis = 0; axis < candidate.rank(); ++axis) {
        if (candidate.strides[axis] != 0) distinct_elements *= candidate.shape[axis];
      }
      const std::pair weight{distinct_elements, !is_given(result_.graph[result_.sites[operand].owner].op)};
      if (weight <= best) continue;
      best = weight;
      result.strides = dense_strides(result.shape, memory_order(candidate.shape, candidate.strides));
    }
    return result;
  }

  LaidOutGraph result_;
  std::vector<Value> row_major_copies_;
};

}  // namespace

std::optional<Site> view_site(const Op& view, const Site& source) {
  Site site = source;
  Layout& layout = site.layout;
  if (const auto* reshape = std::get_if<Reshape>(&view)) {
    std::optional<Strides> strides = reshape_strides(layout.shape, layout.strides, reshape->shape);
    if (!strides) return {};
    layout.shape = reshape->shape;
    layout.strides = std::move(*strides);
  } else if (const auto* permute = std::get_if<Permute>(&view)) {
    layout.shape = permuted(layout.shape, permute->order);
    layout.strides = permuted(layout.strides, permute->order);
  } else if (const auto* slice = std::get_if<Slice>(&view)) {
    const int64_t skipped_bytes = slice->start * layout.strides[slice->axis] * size_bytes(layout.dtype);
    site.offset_bytes += skipped_bytes;
    layout.alignment_bytes = std::min(layout.alignment_bytes, alignment_of(skipped_bytes));
    layout.shape[slice->axis] = slice->length;
    layout.strides[slice->axis] *= slice->step;
  } else {
    layout.shape = std::get<Broadcast>(view).shape;
    const size_t added = layout.rank() - source.layout.rank();
    layout.strides.insert(layout.strides.begin(), added, 0);
    for (size_t axis = added; axis < layout.rank(); ++axis) {
      if (source.layout.shape[axis - added] != layout.shape[axis]) layout.strides[axis] = 0;
    }
  }
  return site;
}

LaidOutGraph lay_out(const Graph& graph, int64_t staged_bytes) {
  LayoutChooser chooser(graph);
  std::vector<Value> renamed(graph.size(), kNoValue);
  const std::vector<std::optional<Strides>> wishes = wished_strides(graph);
  const std::vector<int32_t> phases = phase_of_each(graph);
  std::vector<std::vector<Value>> orders(graph.outputs().empty() ? 1 : graph.outputs().back().phase + 1);
  for (const Value value : execution_order(graph)) orders[phases[value]].push_back(value);
  auto output = graph.outputs().begin();
  for (int32_t phase = 0; phase < std::ssize(orders); ++phase) {
    for (const Value value : orders[phase]) {
      const auto* input = graph[value].as<Input>();
      if (input != nullptr && !input->stable && graph.type(value).bytes() <= staged_bytes) {
        renamed[value] = chooser.add(Copy{}, {chooser.add(*input, {})});
      }
    }
    for (const Value value : orders[phase]) {
      if (renamed[value] != kNoValue) continue;
      std::vector<Value> operands = graph[value].operands;
      for (Value& operand : operands) operand = operand == kNoValue ? kNoValue : renamed[operand];
      renamed[value] = chooser.add(graph[value].op, std::move(operands), wishes[value]);
      if (graph[value].as<Copy>() != nullptr) chooser.note_asked_copy(renamed[value]);
    }
    for (; output != graph.outputs().end() && output->phase == phase; ++output) {
      chooser.add_output(renamed[output->value], *output);
    }
    chooser.end_phase();
  }
  return std::move(chooser).finish();
}

}  // namespace headrace

#include "plan/placement.h"

#include "graph/view_chain.h"

namespace headrace {
namespace {

class Placer {
 public:
  explicit Placer(LaidOutGraph& laid_out)
      : laid_out_(laid_out),
        graph_(laid_out.graph),
        sites_(laid_out.sites),
        users_(laid_out.graph.size()),
        is_output_(laid_out.graph.size()) {
    for (Value value = 0; value < graph_.size(); ++value) {
      for (const Value operand : graph_[value].operands) {
        if (operand != kNoValue) users_[operand].push_back(value);
      }
    }
    for (const Output& output : graph_.outputs()) is_output_[output.value] = true;
  }

  // Moves the result that `value` shows so that `value` lies at `target`, unless that would cost a copy or a kernel's
  // vector accesses.
  bool try_place(Value value, Site target) {
    const ViewChain chain(graph_, value);
    const Node& source = graph_[chain.source];
    if (is_view(source.op) || is_given(source.op) || sites_[chain.source].owner != chain.source) return false;
    for (const Value view : chain.views) {
      const auto* permute = graph_[view].as<Permute>();
      const Op inverse = permute != nullptr ? Op(Permute{.order = inverse_axes(permute->order)})
                                            : Op(Reshape{.shape = graph_.shape(graph_[view].operands[0])});
      std::optional<Site> site = view_site(inverse, target);
      if (!site) return false;
      target = std::move(*site);
    }
    if (writes_rows(source.op) && !is_as_good(target.layout, chain.source)) return false;
    std::vector<std::pair<Value, Site>> moves;
    if (!collect_moves(chain.source, target, moves)) return false;
    for (auto& [moved, site] : moves) sites_[moved] = std::move(site);
    return true;
  }

  // Where a kernel that writes a dense part of a concatenation can work in place, puts its operand there too, and so on
  // back. Otherwise that operand and the concatenation would both be alive.
  void place_overwritten(Value part) {
    const Value result = ViewChain(graph_, part).source;
    const Node& node = graph_[result];
    if (!sites_[result].layout.is_dense()) return;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Value operand = node.operands[i];
      if (operand == kNoValue || !may_overwrite(node.op, i) || graph_.type(operand) != node.type) continue;
      const Value source = ViewChain(graph_, operand).source;
      if (laid_out_.keeps_own_buffer(source) || reads_from(source, result) != 1) continue;
      if (try_place(operand, sites_[result])) return place_overwritten(operand);
    }
  }

 private:
  // How many operands show `value`, directly or through views, among the nodes from `first` on.
  int64_t reads_from(Value value, Value first) const {
    int64_t reads = 0;
    for (const Value user : users_[value]) {
      reads += is_view(graph_[user].op) ? reads_from(user, first) : static_cast<int64_t>(user >= first);
    }
    return reads;
  }

  bool is_as_good(const Layout& layout, Value value) const {
    return layout.has_rows() && (layout.has_vector_rows() || !sites_[value].layout.has_vector_rows());
  }

  bool collect_moves(Value value, const Site& site, std::vector<std::pair<Value, Site>>& moves) const {
    // An output's memory is ours only during its phase.
    const auto is_out_of_reach = [&](Value it) {
      return is_output_[site.owner] && laid_out_.phase_of(it) != laid_out_.phase_of(site.owner);
    };
    if (is_out_of_reach(value)) return false;
    moves.emplace_back(value, site);
    for (const Value user : users_[value]) {
      if (is_out_of_reach(user)) return false;
      const Node& node = graph_[user];
      if (is_view(node.op)) {
        const std::optional<Site> view = view_site(node.op, site);
        if (!view || !collect_moves(user, *view, moves)) return false;
        continue;
      }
      for (size_t i = 0; i < node.operands.size(); ++i) {
        if (node.operands[i] == value && needs_rows(node.op, i) && !is_as_good(site.layout, value)) return false;
      }
    }
    return true;
  }

  const LaidOutGraph& laid_out_;
  const Graph& graph_;
  std::vector<Site>& sites_;
  std::vector<std::vector<Value>> users_;
  std::vector<bool> is_output_;
};

}  // namespace

std::vector<Site> part_sites(const LaidOutGraph& laid_out, Value concat) {
  const Node& node = laid_out.graph[concat];
  Slice slice{.axis = node.as<Concat>()->axis};
  std::vector<Site> sites;
  for (const Value part : node.operands) {
    slice.length = laid_out.graph.shape(part)[slice.axis];
    sites.push_back(view_site(slice, laid_out.sites[concat]).value());
    slice.start += slice.length;
  }
  return sites;
}

void place_results(LaidOutGraph& laid_out, int64_t staged_bytes) {
  const Graph& graph = laid_out.graph;
  Placer placer(laid_out);
  for (const Output& output : graph.outputs()) {
    if (output.phase > 0 || graph.type(output.value).bytes() > staged_bytes) {
      placer.try_place(graph[output.value].operands[0], laid_out.sites[output.value]);
    }
  }
  // Backwards, so that a concatenation has found its own place before its parts are put in it.
  for (Value value = graph.size(); value-- > 0;) {
    if (graph[value].as<Concat>() == nullptr) continue;
    const std::vector<Site> parts = part_sites(laid_out, value);
    for (size_t i = 0; i < parts.size(); ++i) {
      const Value part = graph[value].operands[i];
      if (laid_out.keeps_own_buffer(ViewChain(graph, part).source)) continue;
      if (placer.try_place(part, parts[i])) placer.place_overwritten(part);
    }
  }
}

}  // namespace headrace

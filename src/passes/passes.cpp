#include "passes/passes.h"

#include <algorithm>

#include "passes/rules.h"

namespace headrace {
namespace {

struct Pass {
  std::string_view name;
  void (*run)(Rewriter&, const Capabilities&);
};

template <Rewriter::Rule kRule>
void on_each_node(Rewriter& rewriter, const Capabilities& /*capabilities*/) {
  rewriter.apply(kRule);
}

// Epilogues are fused in the order in which kernels apply them, and before fuse_elementwise, which would hide the
// single instructions that they look for.
constexpr std::array kPasses{
    Pass{"expand_training_ops", rules::expand_training_ops},
    Pass{"merge_twins", rules::merge_twins},
    Pass{"drop_widening", on_each_node<rules::drop_widening>},
    Pass{"fuse_affine", on_each_node<rules::fuse_affine>},
    Pass{"fold_pad_into_conv", on_each_node<rules::fold_pad_into_conv>},
    Pass{"fuse_prologue", on_each_node<rules::fuse_prologue>},
    Pass{"lower_pad", on_each_node<rules::lower_pad>},
    Pass{"fold_upsample_into_conv", on_each_node<rules::fold_upsample_into_conv>},
    Pass{"fuse_shift", on_each_node<rules::fuse_shift>},
    Pass{"pointwise_conv_to_linear", on_each_node<rules::pointwise_conv_to_linear>},
    Pass{"merge_low_rank", on_each_node<rules::merge_low_rank>},
    Pass{"fuse_gate", on_each_node<rules::fuse_gate>},
    Pass{"fuse_activation", on_each_node<rules::fuse_activation>},
    Pass{"fuse_residual", on_each_node<rules::fuse_residual>},
    Pass{"fuse_scale", on_each_node<rules::fuse_scale>},
    Pass{"group_linears", rules::group_linears},
    Pass{"fuse_elementwise", on_each_node<rules::fuse_elementwise>},
    Pass{"inline_constants", on_each_node<rules::inline_constants>},
};

}  // namespace

Graph run_passes(Graph graph, const Capabilities& capabilities, std::span<const std::string_view> skipped) {
  Rewriter rewriter(std::move(graph));
  for (const Pass& pass : kPasses) {
    if (std::ranges::count(skipped, pass.name) > 0) continue;
    pass.run(rewriter, capabilities);
    rewriter.settle();
  }
  Graph result = std::move(rewriter).finish();
  check_graph(result);
  return result;
}

}  // namespace headrace

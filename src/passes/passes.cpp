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
    Pass{"find_rotations", rules::find_rotations},
    Pass{"merge_twins", rules::merge_twins},
    Pass{"rejoin_slices", on_each_node<rules::rejoin_slices>},
    Pass{"drop_widening", on_each_node<rules::drop_widening>},
    Pass{"fuse_affine", on_each_node<rules::fuse_affine>},
    Pass{"narrow_layer_norms", rules::narrow_layer_norms},
    Pass{"fuse_norm_into_rotation", on_each_node<rules::fuse_norm_into_rotation>},
    Pass{"fold_pad_into_conv", on_each_node<rules::fold_pad_into_conv>},
    Pass{"fuse_prologue", on_each_node<rules::fuse_prologue>},
    Pass{"lower_pad", on_each_node<rules::lower_pad>},
    Pass{"fold_upsample_into_conv", on_each_node<rules::fold_upsample_into_conv>},
    Pass{"fuse_shift", on_each_node<rules::fuse_shift>},
    Pass{"pointwise_conv_to_linear", on_each_node<rules::pointwise_conv_to_linear>},
    Pass{"merge_low_rank", rules::merge_low_rank},
    Pass{"fuse_gate", on_each_node<rules::fuse_gate>},
    Pass{"fuse_activation", on_each_node<rules::fuse_activation>},
    Pass{"fuse_residual", on_each_node<rules::fuse_residual>},
    Pass{"fuse_scale", on_each_node<rules::fuse_scale>},
    Pass{"drop_turned_weights", rules::drop_turned_weights},
    Pass{"fuse_scaled_residuals", rules::fuse_scaled_residuals},
    Pass{"group_linears", rules::group_linears},
    Pass{"fuse_elementwise", on_each_node<rules::fuse_elementwise>},
    Pass{"inline_constants", on_each_node<rules::inline_constants>},
};

// A norm is narrowed before its activation is fused on the CPU, and after it on CUDA, where autocast widens that too.
constexpr std::array kBeforeDifferentiating{
    Pass{"drop_round_trip", on_each_node<rules::drop_round_trip>},
    Pass{"merge_twins", rules::merge_twins},
    Pass{"drop_widening", on_each_node<rules::drop_widening>},
    Pass{"narrow_norm", on_each_node<rules::narrow_norm>},
    Pass{"fuse_group_norm_activation", on_each_node<rules::fuse_group_norm_activation>},
    Pass{"narrow_norm", on_each_node<rules::narrow_norm>},
    Pass{"fold_pad_into_conv", on_each_node<rules::fold_pad_into_conv>},
    Pass{"pointwise_conv_to_linear", on_each_node<rules::pointwise_conv_to_linear>},
};

constexpr std::array kAfterDifferentiating{
    Pass{"pack_conv_weights", rules::pack_conv_weights},
    Pass{"group_casts", rules::group_casts},
};

void run(std::span<const Pass> passes, Rewriter& rewriter, const Capabilities& capabilities,
         std::span<const std::string_view> skipped = {}) {
  for (const Pass& pass : passes) {
    if (std::ranges::count(skipped, pass.name) > 0) continue;
    pass.run(rewriter, capabilities);
    rewriter.settle();
  }
}

Graph checked_result(Rewriter& rewriter) {
  Graph result = std::move(rewriter).finish();
  check_graph(result);
  return result;
}

}  // namespace

Graph run_passes(Graph graph, const Capabilities& capabilities, std::span<const std::string_view> skipped) {
  Rewriter rewriter(std::move(graph));
  run(kPasses, rewriter, capabilities, skipped);
  return checked_result(rewriter);
}

Graph run_passes_before_differentiating(Graph graph) {
  Rewriter rewriter(std::move(graph));
  run(kBeforeDifferentiating, rewriter, {});
  return checked_result(rewriter);
}

Graph run_passes_after_differentiating(Graph graph, const Capabilities& capabilities) {
  Rewriter rewriter(std::move(graph));
  run(kAfterDifferentiating, rewriter, capabilities);
  run(kPasses, rewriter, capabilities, std::array<std::string_view, 1>{"merge_twins"});
  return checked_result(rewriter);
}

}  // namespace headrace

// Chooses the tilings of the two passes of attention's gradient, and lays out their scratch.
#include "backends/cuda/attention/gradient.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "backends/cuda/attention/describe.h"
#include "backends/cuda/attention/gradient_problem.h"
#include "core/error.h"

namespace headrace::cuda {
namespace {

// The result is [batch * (queries + 2 * keys), heads, size]. This is a part of it with `tokens` for each of the batch.
HeadTensor part_of(const Layout& result, int64_t tokens) {
  return {.batch_stride = tokens * result.strides[0],
          .token_stride = result.strides[0],
          .head_stride = result.strides[1],
          .vector_rows = result.has_vector_rows()};
}

// Everything but the addresses and the splits.
AttentionGradientProblem describe(const AttentionGradient& op, const KernelSpec& spec) {
  AttentionGradientProblem problem{describe_attention({.scale = op.scale, .causal = op.causal}, spec,
                                                      spec.operands[AttentionGradient::kResult].value())};
  problem.dy = head_tensor(spec.operands[AttentionGradient::kDy].value());
  problem.dquery = part_of(spec.result, problem.queries);
  problem.dkey = problem.dvalue = part_of(spec.result, problem.keys);
  problem.scale = op.scale;
  problem.padded_queries = round_up(problem.queries, kStatisticsGroup);
  return problem;
}

GradientVariants variants_for(DType dtype, bool wgmma) {
  if (dtype == DType::kFloat16) return wgmma ? wgmma_gradient_float16() : mma_gradient_float16();
  return wgmma ? wgmma_gradient_bfloat16() : mma_gradient_bfloat16();
}

struct PassSizes {
  int64_t heads;  // Over the batch.
  int64_t own_tokens, visited_tokens;
  bool may_split = false;
};

struct PassPlan {
  GradientVariant variant;
  int splits = 1;
  int64_t split_tiles = 0;
  int64_t cost = std::numeric_limits<int64_t>::max();
};

// The cost is proportional to the time. The overheads are fitted to times on an H100: fewer warps hide less latency,
// each tile and each block takes a while to start, and partial sums take a further kernel.
PassPlan plan_pass(const GradientVariant& variant, const PassSizes& sizes, int64_t most_splits, int sm_count) {
  constexpr int kBlockOverheadRows = 64;
  constexpr int kBlockOverheadTokens = 256;
  constexpr int kTileOverheadTokens = 32;
  constexpr int kSplitOverheadTokens = 512;
  const int64_t tiles = ceil_div(sizes.visited_tokens, variant.tile_rows);
  const int64_t split_tiles = ceil_div(tiles, most_splits);
  const int64_t splits = ceil_div(tiles, split_tiles);
  const int64_t blocks = sizes.heads * ceil_div(sizes.own_tokens, variant.block_rows) * splits;
  const int64_t tokens = split_tiles * (variant.tile_rows + kTileOverheadTokens) + kBlockOverheadTokens +
                         (splits > 1 ? kSplitOverheadTokens : 0);
  const int64_t rounds = ceil_div(blocks, int64_t{sm_count} * variant.blocks_per_sm);
  return {variant, static_cast<int>(splits), split_tiles,
          rounds * tokens * (variant.block_rows * variant.blocks_per_sm + kBlockOverheadRows)};
}

PassPlan cheapest_plan(std::span<const GradientVariant> variants, const PassSizes& sizes, int sm_count) {
  PassPlan best;
  for (const GradientVariant& variant : variants) {
    // Splitting stops at one round of blocks, which bounds the partial sums whatever the problem's size.
    const int64_t blocks = sizes.heads * ceil_div(sizes.own_tokens, variant.block_rows);
    const int64_t fitting = sizes.may_split ? int64_t{sm_count} * variant.blocks_per_sm / blocks : 1;
    for (const int64_t splits : {int64_t{1}, std::max<int64_t>(fitting, 1)}) {
      const PassPlan plan = plan_pass(variant, sizes, splits, sm_count);
      if (plan.cost < best.cost) best = plan;
    }
  }
  return best;
}

class AttentionGradientKernel final : public Kernel {
 public:
  AttentionGradientKernel(const AttentionGradient& op, const KernelSpec& spec, const DeviceInfo& device)
      : problem_(describe(op, spec)), device_(device), dtype_(spec.result.dtype) {
    const bool wgmma =
        device.hopper && is_plain(problem_, spec) && problem_.dy.vector_rows && problem_.dquery.vector_rows;
    const GradientVariants variants = variants_for(dtype_, wgmma);
    const int64_t heads = problem_.batch * problem_.heads;
    const PassPlan queries = cheapest_plan(least_padded(variants.query_pass, problem_.head_size),
                                           {heads, problem_.queries, problem_.keys}, device.sm_count);
    const PassPlan keys = cheapest_plan(least_padded(variants.key_pass, problem_.head_size),
                                        {heads, problem_.keys, problem_.queries, /*may_split=*/true}, device.sm_count);
    query_pass_ = queries.variant;
    key_pass_ = keys.variant;
    problem_.splits = keys.splits;
    problem_.split_tiles = keys.split_tiles;
    name_ = fmt::format("attention_gradient_{}_{}x{}_{}x{}x{}{}", wgmma ? "wgmma" : "mma", query_pass_.block_rows,
                        query_pass_.tile_rows, key_pass_.block_rows, key_pass_.tile_rows, key_pass_.head_size,
                        keys.splits > 1 ? "_split" : "");
  }

  std::string_view name() const override { return name_; }

  int64_t scratch_bytes() const override {
    const int64_t sums = 2 * problem_.batch * problem_.keys * problem_.heads * key_pass_.head_size;
    return (statistics_count() + (problem_.splits > 1 ? problem_.splits * sums : 0)) * size_bytes(DType::kFloat32);
  }

  void launch(const Launch& launch) const override {
    AttentionGradientProblem problem = problem_;
    bind_operands(problem, launch);
    problem.result.data = const_cast<void*>(launch.operands[AttentionGradient::kResult]);
    problem.dy.data = const_cast<void*>(launch.operands[AttentionGradient::kDy]);
    const auto after = [&](const HeadTensor& part) {
      return static_cast<std::byte*>(part.data) + problem.batch * part.batch_stride * size_bytes(dtype_);
    };
    problem.dquery.data = launch.result;
    problem.dkey.data = after(problem.dquery);
    problem.dvalue.data = after(problem.dkey);
    problem.statistics = static_cast<float*>(launch.scratch);
    problem.partial_sums = problem.statistics + statistics_count();

    cudaStream_t stream = stream_of(launch.queue);
    query_pass_.launch(problem, device_, stream);
    key_pass_.launch(problem, device_, stream);
    if (problem.splits > 1) sum_splits(problem, dtype_, key_pass_.head_size, stream);
  }

 private:
  int64_t statistics_count() const {
    return problem_.batch * problem_.heads * kQueryStatistics * problem_.padded_queries;
  }

  AttentionGradientProblem problem_;
  DeviceInfo device_;
  DType dtype_;
  GradientVariant query_pass_, key_pass_;
  std::string name_;
};

bool covers(const TensorType& query) { return size_bytes(query.dtype) == 2 && query.shape[3] <= kMaxGradientHeadSize; }

}  // namespace

bool has_kernel(const AttentionGradient& /*op*/, OperandTypes operands) {
  return covers(*operands[AttentionGradient::kQuery]);
}

std::unique_ptr<Kernel> prepare(const AttentionGradient& op, const KernelSpec& spec, const DeviceInfo& device) {
  const TensorType query = spec.operands[AttentionGradient::kQuery].value().type();
  if (!covers(query)) {
    throw InternalError(fmt::format("The gradient of attention on {} should have been expanded.", to_string(query)));
  }
  return std::make_unique<AttentionGradientKernel>(op, spec, device);
}

}  // namespace headrace::cuda

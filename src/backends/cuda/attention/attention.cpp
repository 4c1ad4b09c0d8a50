// Chooses the attention kernel and its tiling.
#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "backends/cuda/attention/problem.h"
#include "backends/cuda/kernel_factories.h"

namespace headrace::cuda {
namespace {

HeadTensor head_tensor(const Layout& layout) {
  return {.batch_stride = layout.strides[0],
          .token_stride = layout.strides[1],
          .head_stride = layout.strides[2],
          .vector_rows = layout.has_vector_rows()};
}

const Layout* mask_of(const KernelSpec& spec) {
  if (spec.operands.size() <= Attention::kMask) return nullptr;
  const std::optional<Layout>& mask = spec.operands[Attention::kMask];
  return mask ? &*mask : nullptr;
}

// Everything but the addresses.
AttentionProblem describe(const Attention& op, const KernelSpec& spec) {
  const Layout& key = spec.operands[Attention::kKey].value();
  AttentionProblem problem{.query = head_tensor(spec.operands[Attention::kQuery].value()),
                           .key = head_tensor(key),
                           .value = head_tensor(spec.operands[Attention::kValue].value()),
                           .result = head_tensor(spec.result),
                           .batch = spec.result.shape[0],
                           .heads = spec.result.shape[2],
                           .queries = spec.result.shape[1],
                           .keys = key.shape[1],
                           .head_size = static_cast<int>(spec.result.shape[3]),
                           .log2_scale = op.scale * kLog2E,
                           .causal = op.causal};
  if (const Layout* mask = mask_of(spec)) {
    problem.mask = {.batch_stride = mask->strides[0],
                    .head_stride = mask->strides[1],
                    .query_stride = mask->strides[2],
                    .key_stride = mask->strides[3],
                    .is_bool = mask->dtype == DType::kBool};
  }
  return problem;
}

bool suits_wgmma(const AttentionProblem& problem) {
  // Half the range leaves room to round up to whole tiles.
  constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max() / 2;
  return problem.query.vector_rows && problem.key.vector_rows && problem.value.vector_rows &&
         problem.result.vector_rows && !problem.causal && problem.log2_scale > 0 &&
         std::max(problem.batch * problem.heads * problem.queries, problem.keys) < kMaxCount;
}

AttentionVariants variants_for(DType dtype, bool wgmma) {
  if (dtype == DType::kFloat32) return mma_attention_float32();
  if (dtype == DType::kFloat16) return wgmma ? wgmma_attention_float16() : mma_attention_float16();
  return wgmma ? wgmma_attention_bfloat16() : mma_attention_bfloat16();
}

// Proportional to the time of a variant that runs one block on each SM. The overheads are fitted to times on an H100:
// fewer warps hide less latency, and each tile and each block takes a while to start.
int64_t estimated_cost(const AttentionVariant& variant, const AttentionProblem& problem, int sm_count) {
  constexpr int kBlockOverheadQueries = 64;
  constexpr int kBlockOverheadKeys = 128;
  constexpr int kTileOverheadKeys = 64;
  const int64_t blocks = problem.batch * problem.heads * ceil_div(problem.queries, variant.block_queries);
  const int64_t keys = ceil_div(problem.keys, variant.tile_keys) * (variant.tile_keys + kTileOverheadKeys);
  return ceil_div(blocks, sm_count) * (keys + kBlockOverheadKeys) * (variant.block_queries + kBlockOverheadQueries);
}

// The cheapest of the variants that pad the head least.
AttentionVariant choose(AttentionVariants variants, const AttentionProblem& problem, int sm_count) {
  const auto head_size = &AttentionVariant::head_size;
  const int padded_size = std::ranges::lower_bound(variants, problem.head_size, {}, head_size)->head_size;
  return *std::ranges::min_element(
      std::ranges::lower_bound(variants, padded_size, {}, head_size),
      std::ranges::upper_bound(variants, padded_size, {}, head_size), {},
      [&](const AttentionVariant& variant) { return estimated_cost(variant, problem, sm_count); });
}

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const Attention& op, const KernelSpec& spec, const DeviceInfo& device)
      : problem_(describe(op, spec)), device_(device), masked_(mask_of(spec) != nullptr) {
    const DType dtype = spec.result.dtype;
    const bool wgmma = device.hopper && dtype != DType::kFloat32 && !masked_ && suits_wgmma(problem_);
    variant_ = choose(variants_for(dtype, wgmma), problem_, device.sm_count);
    name_ = fmt::format("attention_{}_{}x{}x{}", wgmma ? "wgmma" : "mma", variant_.block_queries, variant_.tile_keys,
                        variant_.head_size);
  }

  std::string_view name() const override { return name_; }

  void launch(const Launch& launch) const override {
    AttentionProblem problem = problem_;
    problem.query.data = const_cast<void*>(launch.operands[Attention::kQuery]);
    problem.key.data = const_cast<void*>(launch.operands[Attention::kKey]);
    problem.value.data = const_cast<void*>(launch.operands[Attention::kValue]);
    problem.result.data = launch.result;
    if (masked_) problem.mask.data = launch.operands[Attention::kMask];
    variant_.launch(problem, device_, stream_of(launch.queue));
  }

 private:
  AttentionProblem problem_;
  DeviceInfo device_;
  bool masked_;
  AttentionVariant variant_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Attention& op, const KernelSpec& spec, const DeviceInfo& device) {
  return std::make_unique<AttentionKernel>(op, spec, device);
}

}  // namespace headrace::cuda

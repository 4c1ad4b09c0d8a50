// Chooses the attention kernel and its tiling.
#include <fmt/format.h>

#include <algorithm>

#include "backends/cuda/attention/describe.h"
#include "backends/cuda/attention/fp8_attention.h"
#include "backends/cuda/attention/halved_attention.h"
#include "backends/cuda/attention/jobs.h"
#include "backends/cuda/kernel_factories.h"

namespace headrace::cuda {
namespace {

AttentionVariants variants_for(DType dtype, bool wgmma) {
  if (dtype == DType::kFloat32) return mma_attention_float32();
  if (dtype == DType::kFloat16) return wgmma ? wgmma_attention_float16() : mma_attention_float16();
  return wgmma ? wgmma_attention_bfloat16() : mma_attention_bfloat16();
}

// Proportional to the time of a variant that runs one block on each SM. The overheads are fitted to times on an H100:
// fewer warps hide less latency, and each tile and each block takes a while to start.
int64_t estimated_cost(const AttentionVariant& variant, bool wgmma, const AttentionProblem& problem, int sm_count) {
  constexpr int kBlockOverheadQueries = 64;
  constexpr int kBlockOverheadKeys = 128;
  constexpr int kTileOverheadKeys = 64;
  const int64_t heads = problem.batch * problem.heads;
  const int64_t rounds = ceil_div(heads * ceil_div(problem.queries, variant.block_queries), sm_count);
  int64_t queries = rounds * (variant.block_queries + kBlockOverheadQueries);
  if (wgmma) {
    const AttentionJobs jobs =
        balanced_jobs(heads, problem.queries, variant.block_queries / kWarpgroupQueries, sm_count);
    queries -= (rounds - ceil_div(jobs.whole_count, sm_count)) * kWarpgroupQueries;
  }
  const int64_t keys = ceil_div(problem.keys, variant.tile_keys) * (variant.tile_keys + kTileOverheadKeys);
  return (keys + kBlockOverheadKeys) * queries;
}

// The cheapest of the variants that pad the head least.
AttentionVariant choose(DType dtype, bool wgmma, const AttentionProblem& problem, int sm_count) {
  return *std::ranges::min_element(
      least_padded(variants_for(dtype, wgmma), problem.head_size), {},
      [&](const AttentionVariant& variant) { return estimated_cost(variant, wgmma, problem, sm_count); });
}

class AttentionKernel final : public Kernel {
 public:
  AttentionKernel(const Attention& op, const KernelSpec& spec, const DeviceInfo& device)
      : problem_(describe_attention(op, spec, spec.result)), device_(device) {
    const DType dtype = spec.result.dtype;
    const bool plain = is_plain(problem_, spec);
    const bool wgmma = device.hopper && plain;
    variant_ = choose(dtype, wgmma, problem_, device.sm_count);
    if (plain && !wgmma) {
      const AttentionVariants wider = plain_mma_attention(dtype);
      const auto found = std::ranges::find(wider, variant_.head_size, &AttentionVariant::head_size);
      if (found != wider.end()) variant_ = *found;
    }
    name_ = fmt::format("attention_{}_{}x{}x{}", wgmma ? "wgmma" : "mma", variant_.block_queries, variant_.tile_keys,
                        variant_.head_size);
  }

  std::string_view name() const override { return name_; }

  void launch(const Launch& launch) const override {
    AttentionProblem problem = problem_;
    bind_operands(problem, launch);
    problem.result.data = launch.result;
    variant_.launch(problem, device_, stream_of(launch.queue));
  }

 private:
  AttentionProblem problem_;
  DeviceInfo device_;
  AttentionVariant variant_;
  std::string name_;
};

}  // namespace

std::unique_ptr<Kernel> prepare(const Attention& op, const KernelSpec& spec, const DeviceInfo& device) {
  if (auto fp8 = try_fp8_attention(op, spec, device)) return fp8;
  if (auto halved = try_halved_attention(op, spec, device)) return halved;
  return std::make_unique<AttentionKernel>(op, spec, device);
}

}  // namespace headrace::cuda

#include "backends/cuda/attention/describe.h"

#include <limits>

namespace headrace::cuda {
namespace {

const Layout* mask_of(const KernelSpec& spec) {
  if (spec.operands.size() <= Attention::kMask) return nullptr;
  const std::optional<Layout>& mask = spec.operands[Attention::kMask];
  return mask ? &*mask : nullptr;
}

}  // namespace

HeadTensor head_tensor(const Layout& layout) {
  return {.batch_stride = layout.strides[0],
          .token_stride = layout.strides[1],
          .head_stride = layout.strides[2],
          .vector_rows = layout.has_vector_rows()};
}

AttentionProblem describe_attention(const Attention& op, const KernelSpec& spec, const Layout& result) {
  const Layout& key = spec.operands[Attention::kKey].value();
  AttentionProblem problem{.query = head_tensor(spec.operands[Attention::kQuery].value()),
                           .key = head_tensor(key),
                           .value = head_tensor(spec.operands[Attention::kValue].value()),
                           .result = head_tensor(result),
                           .batch = result.shape[0],
                           .heads = result.shape[2],
                           .queries = result.shape[1],
                           .keys = key.shape[1],
                           .head_size = static_cast<int>(result.shape[3]),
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

void bind_operands(AttentionProblem& problem, const Launch& launch) {
  problem.query.data = const_cast<void*>(launch.operands[Attention::kQuery]);
  problem.key.data = const_cast<void*>(launch.operands[Attention::kKey]);
  problem.value.data = const_cast<void*>(launch.operands[Attention::kValue]);
  if (launch.operands.size() > Attention::kMask) problem.mask.data = launch.operands[Attention::kMask];
}

bool is_plain_in_any_type(const AttentionProblem& problem, const KernelSpec& spec) {
  // Half the range leaves room to round up to whole tiles.
  constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max() / 2;
  return mask_of(spec) == nullptr && problem.query.vector_rows && problem.key.vector_rows &&
         problem.value.vector_rows && problem.result.vector_rows && !problem.causal && problem.log2_scale > 0 &&
         problem.batch * problem.heads * std::max(problem.queries, problem.keys) < kMaxCount;
}

bool is_plain(const AttentionProblem& problem, const KernelSpec& spec) {
  return spec.result.dtype != DType::kFloat32 && is_plain_in_any_type(problem, spec);
}

}  // namespace headrace::cuda

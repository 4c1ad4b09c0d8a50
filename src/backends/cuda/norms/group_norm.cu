// The rule that tiles a group norm and chooses its kernel: one launch for small images, else two.
#include <numeric>

#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/norms/group_norm_tile.cuh"

namespace headrace::cuda {
namespace {

// Narrower slabs would use only part of each memory sector, or of each DRAM burst when streaming.
constexpr int64_t kLeastResidentSlabBytes = 64;
constexpr int64_t kLeastStreamedSlabBytes = 256;
// Past this a second launch costs less than narrow slabs do, even when a cluster of blocks shares each.
constexpr size_t kLargestResidentTileBytes = 16 << 10;
// The same for moments alone, which need no second pass over the tile.
constexpr size_t kLargestMeasuredTileBytes = 96 << 10;
constexpr int64_t kStreamedBlocksOnSm = 2;

bool vectors_touch_two_groups_at_most(int64_t group_channels, int64_t lanes) {
  return group_channels + std::gcd(group_channels, lanes) >= lanes;
}

// The narrowest slab of at least `least_bytes`, or else the widest that a block can take. Its chunks are not yet set.
std::optional<GroupNormTiling> cut_slabs(const NormProblem& problem, DType dtype, int64_t lanes, int64_t least_bytes) {
  std::optional<GroupNormTiling> tiling;
  for (int groups = 1; groups <= kMostSlabGroups; ++groups) {
    const int64_t channels = groups * problem.group_channels;
    if (problem.groups % groups != 0 || channels % lanes != 0 || channels / lanes > kMostTileThreads) continue;
    tiling = {problem, static_cast<int>(problem.groups / groups), groups, static_cast<int>(channels / lanes)};
    if (channels * size_bytes(dtype) >= least_bytes) break;
  }
  return tiling;
}

// At most that many, and none of them empty.
GroupNormTiling cut_chunks(GroupNormTiling tiling, int64_t chunks) {
  tiling.chunk_positions = ceil_div(tiling.problem.positions, chunks);
  tiling.chunks = static_cast<int>(ceil_div(tiling.problem.positions, tiling.chunk_positions));
  const int64_t steps = ceil_div(tiling.chunk_positions, kMostTileThreads / tiling.columns);
  tiling.rows = static_cast<int>(ceil_div(tiling.chunk_positions, steps));
  return tiling;
}

std::optional<GroupNormTiling> whole_slabs(const NormProblem& problem, DType dtype, size_t largest_tile_bytes) {
  const auto slabs = cut_slabs(problem, dtype, kVectorBytes / size_bytes(dtype), kLeastResidentSlabBytes);
  if (!slabs) return std::nullopt;
  const GroupNormTiling tiling = cut_chunks(*slabs, 1);
  return tiling.tile_bytes() <= largest_tile_bytes ? std::optional(tiling) : std::nullopt;
}

std::optional<GroupNormTiling> streamed_tiling(const NormProblem& problem, DType dtype, int64_t lanes,
                                               const DeviceInfo& device) {
  const auto slabs = cut_slabs(problem, dtype, lanes, kLeastStreamedSlabBytes);
  if (!slabs) return std::nullopt;
  // As many blocks as run at once, but no chunk so short that threads would idle.
  const int64_t chunks = kStreamedBlocksOnSm * device.sm_count / (problem.images * slabs->slabs);
  return cut_chunks(*slabs,
                    std::clamp<int64_t>(chunks, 1, ceil_div(problem.positions * slabs->columns, kMostTileThreads)));
}

NormProblem problem_of(const Layout& x, int64_t groups) {
  return {.images = x.shape[0],
          .positions = x.shape[1],
          .groups = groups,
          .group_channels = x.shape[2] / groups,
          .x = {x.strides[0], x.strides[1]},
          .centered = true};
}

std::unique_ptr<Kernel> choose_kernel(const NormProblem& problem, DType dtype, bool vector_rows,
                                      const DeviceInfo& device) {
  const int64_t lanes = kVectorBytes / size_bytes(dtype);
  const bool vectors = vector_rows && vectors_touch_two_groups_at_most(problem.group_channels, lanes);
  const bool may_reside = vectors && problem.work == NormWork::kWhole;
  if (const auto tiling = may_reside ? whole_slabs(problem, dtype, kLargestResidentTileBytes) : std::nullopt) {
    return prepare_resident_group_norm(dtype, *tiling);
  }
  const bool measures = vectors && problem.work == NormWork::kMeasure;
  if (const auto tiling = measures ? whole_slabs(problem, dtype, kLargestMeasuredTileBytes) : std::nullopt) {
    return prepare_streamed_group_norm(dtype, vectors, *tiling);
  }
  if (const auto tiling = streamed_tiling(problem, dtype, vectors ? lanes : 1, device)) {
    return prepare_streamed_group_norm(dtype, vectors, *tiling);
  }
  return prepare_general_norm(problem.work == NormWork::kMeasure ? "group_moments_general" : "group_norm_general",
                              dtype, problem);
}

}  // namespace

std::unique_ptr<Kernel> prepare(const GroupMoments& op, const KernelSpec& spec, const DeviceInfo& device) {
  const Layout& x = *spec.operands[0];
  NormProblem problem = problem_of(x, op.groups);
  problem.work = NormWork::kMeasure;
  problem.moments = MomentsLayout::of(spec.result);
  return choose_kernel(problem, x.dtype, x.has_vector_rows(), device);
}

std::unique_ptr<Kernel> prepare(const GroupNorm& op, const KernelSpec& spec, const DeviceInfo& device) {
  const Layout& x = *spec.operands[GroupNorm::kX];
  NormProblem problem = problem_of(x, op.groups);
  problem.result = {spec.result.strides[0], spec.result.strides[1]};
  problem.epsilon = op.epsilon;
  problem.activation = op.activation;
  problem.wide_affine = has_wide_affine(spec, GroupNorm::kWeight, 2);
  if (spec.operands.size() > GroupNorm::kMoments) {
    problem.work = NormWork::kNormalise;
    problem.moments = MomentsLayout::of(*spec.operands[GroupNorm::kMoments]);
  }
  const bool vector_rows = all_have_vector_rows({spec.op, spec.operands.first(GroupNorm::kMoments), spec.result});
  return choose_kernel(problem, x.dtype, vector_rows, device);
}

}  // namespace headrace::cuda

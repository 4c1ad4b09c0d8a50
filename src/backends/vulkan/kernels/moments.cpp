// Norms over positions. Each channel's moments are taken in chunks of positions, and then merged by group.
#include <algorithm>
#include <bit>

#include "backends/vulkan/kernels/kernels.h"

namespace headrace::vulkan {
namespace {

constexpr uint32_t kThreads = 256, kMergingThreads = 128;
constexpr int64_t kMostChunks = 1024;
// The kinds of moments_merge.comp.
enum class Merge : uint8_t { kChunksToMoments, kChunksToFactors, kStripsToMoments };

// The tiles of channel_tile.glsl, on x [batch, positions, channels].
struct Tiles {
  int64_t lanes_across, across, chunk_positions, chunks, count;

  Tiles(const Layout& x, const Traits& traits) {
    const int64_t runs = ceil_div(x.shape[2], 4);
    lanes_across = std::min<int64_t>(16, std::bit_ceil(static_cast<uint64_t>(runs)));
    across = ceil_div(runs, lanes_across);
    const int64_t wanted = std::min(kMostChunks, ceil_div(int64_t{8} * traits.units, across * x.shape[0]));
    // A longer chunk would let the running means drift.
    const int64_t steps = std::clamp<int64_t>(ceil_div(x.shape[1], wanted * kThreads / lanes_across), 4, 512);
    chunk_positions = steps * kThreads / lanes_across;
    chunks = ceil_div(x.shape[1], chunk_positions);
    count = x.shape[0] * chunks * across;
  }
  std::array<int64_t, 8> sizes(const Layout& x) const {
    return {x.shape[1], x.shape[2], x.strides[0], x.strides[1], lanes_across, across, chunk_positions, chunks};
  }
};

struct Merging {
  Merge kind;
  int64_t groups;
  Address result;
  std::array<int64_t, 2> result_strides;
  std::array<Address, 2> style;
  std::array<int64_t, 4> style_strides{};
  float epsilon = 0, base_gain = 0;
};

void add_merge(const Merging& merging, Address parts, const Layout& x, std::array<int64_t, 5> sizes, Recipe& recipe) {
  recipe.add({.shader = "moments_merge",
              .threads = kMergingThreads,
              .constants = Words(false, merging.kind),
              .groups = x.shape[0] * merging.groups,
              .addresses = {merging.result.written(), parts, merging.style[0], merging.style[1]},
              .push = Words(x.shape[1], x.shape[2], merging.groups, sizes, merging.result_strides,
                            merging.style_strides, merging.epsilon, merging.base_gain)});
}

void add_moments(const Merging& merging, const Layout& x, Recipe& recipe) {
  const Tiles tiles(x, recipe.traits);
  const Address parts = recipe.scratch(x.shape[0] * tiles.chunks * x.shape[2] * 2 * 4);
  recipe.add({.shader = "moments_chunks",
              .constants = Words(x.dtype, has_vectors(x, 4)),
              .groups = tiles.count,
              .addresses = {parts.written(), Address::operand(0)},
              .push = Words(tiles.sizes(x))});
  add_merge(merging, parts, x, {tiles.chunks, tiles.chunk_positions}, recipe);
}

}  // namespace

void plan_kernel(const GroupMoments& op, const KernelSpec& spec, Recipe& recipe) {
  const Strides& strides = spec.result.strides;
  add_moments({Merge::kChunksToMoments, op.groups, Address::result(), {strides[0], strides[2]}}, *spec.operands[0],
              recipe);
}

void plan_kernel(const GroupNorm& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout& x = *spec.operands[GroupNorm::kX];
  const Address moments = recipe.scratch(x.shape[0] * op.groups * GroupMoments::kMomentCount * 4);
  Merging merging{Merge::kChunksToMoments,
                  op.groups,
                  moments,
                  {op.groups * GroupMoments::kMomentCount, GroupMoments::kMomentCount}};
  if (spec.operands.size() > GroupNorm::kMoments && spec.operands[GroupNorm::kMoments]) {
    const Layout& strips = *spec.operands[GroupNorm::kMoments];
    merging.kind = Merge::kStripsToMoments;
    add_merge(merging, Address::operand(GroupNorm::kMoments), x,
              {strips.shape[1], 0, strips.strides[0], strips.strides[1], strips.strides[2]}, recipe);
  } else {
    add_moments(merging, x, recipe);
  }
  const Tiles tiles(x, recipe.traits);
  const bool vectors = have_vectors(spec.operands.first(GroupNorm::kMoments), 4) && has_vectors(spec.result, 4);
  recipe.add({.shader = "group_norm",
              .constants = Words(x.dtype, vectors, op.activation),
              .groups = tiles.count,
              .addresses = {Address::result(), Address::operand(GroupNorm::kX), Address::operand(GroupNorm::kWeight),
                            Address::operand(GroupNorm::kBias), moments},
              .push = Words(tiles.sizes(x), spec.result.strides[0], spec.result.strides[1], op.groups, op.epsilon)});
}

void plan_kernel(const NormFactors& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout& x = *spec.operands[NormFactors::kX];
  const auto stride = [&](size_t operand, size_t axis) {
    return spec.operands[operand] ? spec.operands[operand]->strides[axis] : 0;
  };
  add_moments({Merge::kChunksToFactors,
               x.shape[2],
               Address::result(),
               {spec.result.strides[0], spec.result.strides[1]},
               {Address::operand(op.kGain), Address::operand(op.kShift)},
               {stride(op.kGain, 0), stride(op.kGain, 1), stride(op.kShift, 0), stride(op.kShift, 1)},
               op.epsilon,
               op.base_gain},
              x, recipe);
}

}  // namespace headrace::vulkan

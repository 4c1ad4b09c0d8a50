// The parts that the group norm's kernels are built from.
//
// A slab is some whole groups that are also whole vectors: 40 channels where groups have 10 and vectors 8. A block
// takes one chunk of the positions of one slab, and a thread one vector of channels at every so many positions. A
// vector may straddle two groups, its low and its high one, but no more.
#pragma once

#include "backends/cuda/norms/norm_tensors.cuh"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {

constexpr int kMostTileThreads = 512;
constexpr int kMostSlabGroups = 32;

struct GroupNormTiling {
  NormProblem problem;
  int slabs, slab_groups;
  int columns, rows;  // Of threads: vectors across the slab, and positions side by side.
  int chunks;
  int64_t chunk_positions;

  dim3 grid() const { return static_cast<unsigned>(problem.images * slabs * chunks); }
  dim3 block() const { return static_cast<unsigned>(round_up(columns * rows, kWarpSize)); }
  size_t tile_bytes() const { return ceil_div(chunk_positions, rows) * block().x * kVectorBytes; }
};

// A whole warp merges part(0) to part(parts - 1). The first is not empty, and empty ones have finite means.
template <class Part>
__device__ __forceinline__ Moments merge_moments(int parts, Part part) {
  const int lane = threadIdx.x % kWarpSize;
  const float origin = part(0).mean;
  float2 sums{0, 0};
#pragma unroll 4
  for (int i = lane; i < parts; i += kWarpSize) {
    const Moments moments = part(i);
    sums = {sums.x + moments.count, sums.y + moments.count * (moments.mean - origin)};
  }
  sums = reduce_lanes(sums, kWarpSize, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
  const float mean = origin + __fdividef(sums.y, sums.x);
  float squares = 0;
#pragma unroll 4
  for (int i = lane; i < parts; i += kWarpSize) {
    const Moments moments = part(i);
    squares += moments.squared_deviations + moments.count * (moments.mean - mean) * (moments.mean - mean);
  }
  return {sums.x, mean, reduce_lanes(squares, kWarpSize, Plus{})};
}

// Calls visit(group) with a whole warp for each group of the slab.
template <class Visit>
__device__ __forceinline__ void for_each_group(const GroupNormTiling& tiling, Visit visit) {
#pragma unroll 1
  for (int group = threadIdx.x / kWarpSize; group < tiling.slab_groups; group += blockDim.x / kWarpSize) visit(group);
}

// A thread's share of the block's tile.
template <class T, int kLanes>
struct Strip {
  int chunk, slab;  // The slab is counted through all images.
  int64_t channel;
  int steps;                    // How many positions it has; 0 for a spare thread.
  int low_group, low_lanes;     // Within the slab.
  int64_t x_step, result_step;  // In elements.
  const T* x;
  T* result;

  __device__ __forceinline__ Strip(const GroupNormTiling& tiling, const NormTensors<T>& tensors) {
    const NormProblem& problem = tiling.problem;
    const auto group_channels = static_cast<unsigned>(problem.group_channels);
    const unsigned row = threadIdx.x / tiling.columns;
    const unsigned slab_channel = threadIdx.x % tiling.columns * kLanes;
    chunk = blockIdx.x % tiling.chunks;
    slab = blockIdx.x / tiling.chunks;
    const int64_t image = static_cast<unsigned>(slab) / tiling.slabs;
    channel = (slab - image * tiling.slabs) * tiling.columns * kLanes + slab_channel;
    const int64_t first = chunk * tiling.chunk_positions;
    const auto positions = static_cast<unsigned>(min(tiling.chunk_positions, problem.positions - first));
    steps = row < tiling.rows ? (positions + tiling.rows - 1 - row) / tiling.rows : 0;
    low_group = slab_channel / group_channels;
    low_lanes = min((low_group + 1) * group_channels - slab_channel, kLanes);
    x_step = tiling.rows * problem.x.position;
    result_step = tiling.rows * problem.result.position;
    x = tensors.x + image * problem.x.image + (first + row) * problem.x.position + channel;
    result = tensors.result + image * problem.result.image + (first + row) * problem.result.position + channel;
  }
};

// A thread's running sums for each of its channels, taken about the first value it saw there.
template <class T, int kLanes>
class ChannelSums {
 public:
  __device__ __forceinline__ explicit ChannelSums(const Vector<T, kLanes>& first) { first.unpack(origins_); }

  __device__ __forceinline__ void add(const Vector<T, kLanes>& vector) {
    float values[kLanes];
    vector.unpack(values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float difference = values[i] - origins_[i];
      sums_[i] += difference;
      squares_[i] += difference * difference;
    }
  }

  // Of lanes [begin, end), over `steps` positions.
  __device__ __forceinline__ Moments moments(int begin, int end, int steps) const {
    if (steps == 0 || begin == end) return {};
    const auto positions = static_cast<float>(steps);
    const float share = __fdividef(1, positions);
    const float origin = begin == 0 ? origins_[0] : origins_[kLanes - 1];
    float means[kLanes];
    float total = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      means[i] = (origins_[i] - origin) + sums_[i] * share;
      if (i >= begin && i < end) total += means[i];
    }
    const auto lanes = static_cast<float>(end - begin);
    const float mean = __fdividef(total, lanes);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float within = squares_[i] - sums_[i] * share * sums_[i];
      if (i >= begin && i < end) squares += within + positions * (means[i] - mean) * (means[i] - mean);
    }
    return {lanes * positions, origin + mean, squares};
  }

 private:
  float origins_[kLanes];
  float sums_[kLanes] = {};
  float squares_[kLanes] = {};
};

// Every thread's moments, in shared memory.
class TileMoments {
 public:
  template <class T, int kLanes>
  __device__ __forceinline__ void put(const GroupNormTiling& tiling, const Strip<T, kLanes>& strip,
                                      const ChannelSums<T, kLanes>& sums) {
    const int row = threadIdx.x / tiling.columns;
    if (row >= tiling.rows) return;
    const int mine = threadIdx.x % tiling.columns * tiling.rows + row;
    low_[mine] = sums.moments(0, strip.low_lanes, strip.steps);
    high_[mine] = sums.moments(strip.low_lanes, kLanes, strip.steps);
  }

  // A barrier, and then report(group, its moments over the tile) with a whole warp for each group.
  template <int kLanes, class Report>
  __device__ __forceinline__ void merge(const GroupNormTiling& tiling, Report report) const {
    __syncthreads();
    const auto group_channels = static_cast<int>(tiling.problem.group_channels);
    for_each_group(tiling, [&](int group) {
      const int first_channel = group * group_channels;
      const int begin = first_channel / kLanes * tiling.rows;
      const int end = (first_channel + group_channels + kLanes - 1) / kLanes * tiling.rows;
      const int high_parts = first_channel % kLanes != 0 ? tiling.rows : 0;
      report(group, merge_moments(end - begin, [&](int i) { return (i < high_parts ? high_ : low_)[begin + i]; }));
    });
  }

 private:
  // Each is [column][row], so that a group's parts are a run of high ones, perhaps, and then a run of low ones.
  Moments low_[kMostTileThreads], high_[kMostTileThreads];
};

struct GroupScale {
  float mean, inverse_deviation;

  __device__ static GroupScale of(const Moments& moments, float epsilon) {
    return {moments.mean, rsqrtf(relu(__fdividef(moments.squared_deviations, moments.count)) + epsilon)};
  }
};

// activation(x * scale + shift) for a thread's channels.
template <class T, int kLanes>
class Normaliser {
 public:
  template <class W>
  __device__ __forceinline__ Normaliser(const Strip<T, kLanes>& strip, const Affine<W, kLanes>& affine,
                                        const GroupScale* groups) {
    affine.weight.unpack(scales_);
    affine.bias.unpack(shifts_);
    const GroupScale low = groups[strip.low_group];
    const GroupScale high = groups[strip.low_group + (strip.low_lanes < kLanes)];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const GroupScale group = i < strip.low_lanes ? low : high;
      scales_[i] *= group.inverse_deviation;
      shifts_[i] -= group.mean * scales_[i];
    }
  }

  __device__ __forceinline__ void write(const Vector<T, kLanes>& vector, Activation activation, T* to) const {
    float values[kLanes];
    vector.unpack(values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) values[i] = values[i] * scales_[i] + shifts_[i];
    activate(activation, values);
    store_floats(to, values);
  }

 private:
  float scales_[kLanes], shifts_[kLanes];
};

std::unique_ptr<Kernel> prepare_resident_group_norm(DType dtype, const GroupNormTiling& tiling);
std::unique_ptr<Kernel> prepare_streamed_group_norm(DType dtype, bool vectors, const GroupNormTiling& tiling);

}  // namespace headrace::cuda

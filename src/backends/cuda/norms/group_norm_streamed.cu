// Group norm, weight, bias and activation for all but small images; float32 statistics.
// One launch leaves each tile's moments in scratch, and a second merges them and writes the result. Two reads and one
// write of each element: memory-bound. The second walks its tile backwards, to start with what is still in the cache.
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/norms/group_norm_tile.cuh"

namespace headrace::cuda {
namespace {

constexpr int kLoadsInFlight = 4;

// Calls visit on the vector at from[i * stride] for i from 0 to count - 1.
template <class T, int kLanes, class Visit>
__device__ __forceinline__ void stream_vectors(const T* from, int64_t stride, int count, Visit visit) {
#pragma unroll 1
  for (int first = 0; first < count; first += kLoadsInFlight) {
    Vector<T, kLanes> vectors[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, from += stride) {
      if (first + i < count) vectors[i] = Vector<T, kLanes>::load(from);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i < count) visit(vectors[i]);
    }
  }
}

// Scratch is [image][group][chunk].
template <class Pointer>
__device__ Pointer chunks_of(Pointer scratch, const GroupNormTiling& tiling, int64_t slab, int group) {
  return scratch + (slab * tiling.slab_groups + group) * tiling.chunks;
}

template <class T, int kLanes>
__global__ void __launch_bounds__(kMostTileThreads, 2)
    measure_tiles(GroupNormTiling tiling, NormTensors<T> tensors, Moments* scratch) {
  using Channels = Vector<T, kLanes>;
  const Strip<T, kLanes> strip(tiling, tensors);
  if (threadIdx.x < tiling.columns) Affine<T, kLanes>::prefetch(tensors, strip.channel);
  begin_kernel();
  ChannelSums<T, kLanes> sums(strip.steps > 0 ? Channels::load(strip.x) : Channels{});
  stream_vectors<T, kLanes>(strip.x + strip.x_step, strip.x_step, strip.steps - 1,
                            [&](const Channels& vector) { sums.add(vector); });
  __shared__ TileMoments tile;
  tile.put(tiling, strip, sums);
  tile.merge<kLanes>(tiling, [&](int group, const Moments& moments) {
    if (threadIdx.x % kWarpSize == 0) chunks_of(scratch, tiling, strip.slab, group)[strip.chunk] = moments;
  });
}

template <class T, int kLanes>
__global__ void __launch_bounds__(kMostTileThreads, 2)
    normalise_tiles(GroupNormTiling tiling, NormTensors<T> tensors, Moments* scratch) {
  __shared__ GroupScale groups[kMostSlabGroups];
  const Strip<T, kLanes> strip(tiling, tensors);
  begin_kernel();
  const auto affine = Affine<T, kLanes>::load(tensors, strip.channel);
  for_each_group(tiling, [&](int group) {
    const Moments* chunks = chunks_of(scratch, tiling, strip.slab, group);
    const Moments moments = merge_moments(tiling.chunks, [&](int chunk) { return chunks[chunk]; });
    if (threadIdx.x % kWarpSize == 0) groups[group] = GroupScale::of(moments, tiling.problem.epsilon);
  });
  __syncthreads();
  const Normaliser<T, kLanes> normaliser(strip, affine, groups);
  const int last = strip.steps - 1;
  T* to = strip.result + last * strip.result_step;
  stream_vectors<T, kLanes>(strip.x + last * strip.x_step, -strip.x_step, strip.steps,
                            [&](const Vector<T, kLanes>& vector) {
                              normaliser.write(vector, tiling.problem.activation, to);
                              to -= strip.result_step;
                            });
}

template <class T, int kLanes>
std::unique_ptr<Kernel> bind(std::string_view name, const GroupNormTiling& tiling) {
  const auto launch_both = [=](const Launch& launch) {
    for (const auto kernel : {measure_tiles<T, kLanes>, normalise_tiles<T, kLanes>}) {
      launch_kernel(kernel, tiling.grid(), tiling.block(), 0, stream_of(launch.queue), tiling, NormTensors<T>(launch),
                    static_cast<Moments*>(launch.scratch));
    }
  };
  return make_kernel(name, launch_both,
                     tiling.problem.images * tiling.problem.groups * tiling.chunks * sizeof(Moments));
}

}  // namespace

std::unique_ptr<Kernel> prepare_streamed_group_norm(DType dtype, bool vectors, const GroupNormTiling& tiling) {
  return dispatch_float(dtype, [&]<class T>(T) {
    return vectors ? bind<T, kVectorLanes<T>>("group_norm_streamed", tiling)
                   : bind<T, 1>("group_norm_streamed_elements", tiling);
  });
}

}  // namespace headrace::cuda

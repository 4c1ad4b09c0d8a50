// Group norm, weight, bias and activation for all but small images; float32 statistics.
// One launch leaves each tile's moments in scratch, and a second merges them and writes the result. Two reads and one
// write of each element: memory-bound. The second walks its tile backwards, to start with what is still in the cache.
// A split norm takes the two halves as ops of their own.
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

constexpr bool measures_in_one_launch(const GroupNormTiling& tiling) {
  return tiling.problem.work == NormWork::kMeasure && tiling.chunks == 1;
}

// Scratch is [image][group][chunk].
template <class Pointer>
__device__ Pointer chunks_of(Pointer scratch, const GroupNormTiling& tiling, int64_t slab, int group) {
  return scratch + (slab * tiling.slab_groups + group) * tiling.chunks;
}

template <class T, class W, int kLanes>
__global__ void __launch_bounds__(kMostTileThreads, 2)
    measure_tiles(GroupNormTiling tiling, NormTensors<T> tensors, Moments* scratch) {
  using Channels = Vector<T, kLanes>;
  const Strip<T, kLanes> strip(tiling, tensors);
  if (threadIdx.x < tiling.columns) Affine<W, kLanes>::prefetch(tensors, strip.channel);
  begin_kernel();
  ChannelSums<T, kLanes> sums(strip.steps > 0 ? Channels::load(strip.x) : Channels{});
  stream_vectors<T, kLanes>(strip.x + strip.x_step, strip.x_step, strip.steps - 1,
                            [&](const Channels& vector) { sums.add(vector); });
  __shared__ TileMoments tile;
  tile.put(tiling, strip, sums);
  tile.merge<kLanes>(tiling, [&](int group, const Moments& moments) {
    if (threadIdx.x % kWarpSize != 0) return;
    if (measures_in_one_launch(tiling)) {
      tiling.problem.moments.store(reinterpret_cast<float*>(tensors.result), strip.slab / tiling.slabs,
                                   strip.slab % tiling.slabs * tiling.slab_groups + group, moments);
    } else {
      chunks_of(scratch, tiling, strip.slab, group)[strip.chunk] = moments;
    }
  });
}

// A warp for each group of each image.
__global__ void __launch_bounds__(kWarpSize)
    merge_tiles(GroupNormTiling tiling, const Moments* scratch, float* result) {
  begin_kernel();
  const Moments* chunks = scratch + int64_t{blockIdx.x} * tiling.chunks;
  const Moments moments = merge_moments(tiling.chunks, [&](int chunk) { return chunks[chunk]; });
  const auto groups = static_cast<unsigned>(tiling.problem.groups);
  if (threadIdx.x == 0) tiling.problem.moments.store(result, blockIdx.x / groups, blockIdx.x % groups, moments);
}

template <class T, class W, int kLanes, bool kGiven>
__global__ void __launch_bounds__(kMostTileThreads, 2)
    normalise_tiles(GroupNormTiling tiling, NormTensors<T> tensors, Moments* scratch) {
  __shared__ GroupScale groups[kMostSlabGroups];
  const Strip<T, kLanes> strip(tiling, tensors);
  begin_kernel();
  const auto affine = Affine<W, kLanes>::load(tensors, strip.channel);
  for_each_group(tiling, [&](int group) {
    const Moments* chunks = chunks_of(scratch, tiling, strip.slab, group);
    const MomentsLayout& given = tiling.problem.moments;
    const Moments moments = merge_moments(kGiven ? given.strips : tiling.chunks, [&](int part) {
      if constexpr (!kGiven) return chunks[part];
      const int first_group = strip.slab % tiling.slabs * tiling.slab_groups;
      return given.load(tensors.moments, strip.slab / tiling.slabs, part, first_group + group);
    });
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

template <class T, class W, int kLanes>
std::unique_ptr<Kernel> bind(std::string_view name, const GroupNormTiling& tiling) {
  const NormProblem& problem = tiling.problem;
  const NormWork work = problem.work;
  const auto launch_all = [=](const Launch& launch) {
    auto* scratch = static_cast<Moments*>(launch.scratch);
    const auto launch_tiles = [&](auto kernel) {
      launch_kernel(kernel, tiling.grid(), tiling.block(), 0, stream_of(launch.queue), tiling, NormTensors<T>(launch),
                    scratch);
    };
    if (work == NormWork::kNormalise) return launch_tiles(normalise_tiles<T, W, kLanes, true>);
    launch_tiles(measure_tiles<T, W, kLanes>);
    if (work == NormWork::kWhole) return launch_tiles(normalise_tiles<T, W, kLanes, false>);
    if (measures_in_one_launch(tiling)) return;
    launch_kernel(merge_tiles, dim3(static_cast<unsigned>(tiling.problem.images * tiling.problem.groups)),
                  dim3(kWarpSize), 0, stream_of(launch.queue), tiling, static_cast<const Moments*>(scratch),
                  static_cast<float*>(launch.result));
  };
  const int64_t scratch_moments = work == NormWork::kNormalise ? 0 : problem.images * problem.groups * tiling.chunks;
  return make_kernel(name, launch_all, scratch_moments * sizeof(Moments));
}

}  // namespace

std::unique_ptr<Kernel> prepare_streamed_group_norm(DType dtype, bool vectors, const GroupNormTiling& tiling) {
  const bool measures = tiling.problem.work == NormWork::kMeasure;
  return dispatch_norm(dtype, tiling.problem.wide_affine, [&]<class T, class W>(T, W) {
    return vectors
               ? bind<T, W, kVectorLanes<T>>(measures ? "group_moments_streamed" : "group_norm_streamed", tiling)
               : bind<T, W, 1>(measures ? "group_moments_streamed_elements" : "group_norm_streamed_elements", tiling);
  });
}

}  // namespace headrace::cuda

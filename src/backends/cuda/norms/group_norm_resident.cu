// Group norm, weight, bias and activation in one launch, on channels-last rows of aligned vectors; float32 statistics.
// A block holds a whole slab in shared memory between the statistics and the result, so there is one read and one write
// of each element, and the whole read is in flight at once. The slabs are small, so the time is latency.
#include "backends/cuda/ampere.cuh"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/norms/group_norm_tile.cuh"

namespace headrace::cuda {
namespace {

template <class T, class W>
__global__ void __launch_bounds__(kMostTileThreads, 2)
    group_norm_resident(GroupNormTiling tiling, NormTensors<T> tensors) {
  constexpr int kLanes = kVectorLanes<T>;
  extern __shared__ uint4 tile_vectors[];
  __shared__ TileMoments tile;
  __shared__ GroupScale groups[kMostSlabGroups];
  // A thread reads only what it copied itself, so the tile needs no barrier.
  Vector<T>* const held = reinterpret_cast<Vector<T>*>(tile_vectors) + threadIdx.x;
  const Strip<T, kLanes> strip(tiling, tensors);
  if (threadIdx.x < tiling.columns) Affine<W, kLanes>::prefetch(tensors, strip.channel);
  begin_kernel();

#pragma unroll 4
  for (int step = 0; step < strip.steps; ++step)
    copy_async(shared_address(held + step * blockDim.x), strip.x + step * strip.x_step);
  commit_copies();
  wait_for_copies<0>();

  ChannelSums<T, kLanes> sums(strip.steps > 0 ? held[0] : Vector<T>{});
#pragma unroll 2
  for (int step = 1; step < strip.steps; ++step) sums.add(Vector<T>(held[step * blockDim.x]));
  tile.put(tiling, strip, sums);
  const auto affine = Affine<W, kLanes>::load(tensors, strip.channel);
  tile.merge<kLanes>(tiling, [&](int group, const Moments& moments) {
    if (threadIdx.x % kWarpSize == 0) groups[group] = GroupScale::of(moments, tiling.problem.epsilon);
  });
  __syncthreads();

  const Normaliser<T, kLanes> normaliser(strip, affine, groups);
#pragma unroll 1
  for (int step = 0; step < strip.steps; ++step) {
    normaliser.write(Vector<T>(held[step * blockDim.x]), tiling.problem.activation,
                     strip.result + step * strip.result_step);
  }
}

}  // namespace

std::unique_ptr<Kernel> prepare_resident_group_norm(DType dtype, const GroupNormTiling& tiling) {
  return dispatch_norm(dtype, tiling.problem.wide_affine, [&]<class T, class W>(T, W) {
    return make_kernel("group_norm_resident", [=](const Launch& launch) {
      launch_kernel(group_norm_resident<T, W>, tiling.grid(), tiling.block(), tiling.tile_bytes(),
                    stream_of(launch.queue), tiling, NormTensors<T>(launch));
    });
  });
}

}  // namespace headrace::cuda

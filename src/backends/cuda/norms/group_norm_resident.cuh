// Group norm, weight, bias and activation in one launch, on channels-last rows of aligned vectors; float32 statistics.
// The tile stays in shared memory between the statistics and the result, so there is one read and one write of each
// element, and the whole read is in flight at once. The blocks of a cluster share a slab and trade their moments.
// At a UNet's sizes the time is latency, plus the two special-function instructions of each SiLU.
#pragma once

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/norms/group_norm_tile.cuh"

namespace headrace::cuda {

// `Exchange` turns the moments of each block's tile into those of its slab.
template <class T, class Exchange>
__global__ void __launch_bounds__(kMostTileThreads, 2)
    group_norm_resident(GroupNormTiling tiling, NormTensors<T> tensors) {
  constexpr int kLanes = kVectorLanes<T>;
  extern __shared__ uint4 tile_vectors[];
  __shared__ TileMoments tile;
  __shared__ GroupScale groups[kMostSlabGroups];
  // A thread reads only what it copied itself, so the tile needs no barrier.
  Vector<T>* const held = reinterpret_cast<Vector<T>*>(tile_vectors) + threadIdx.x;
  const Strip<T, kLanes> strip(tiling, tensors);
  Exchange::announce();
  if (threadIdx.x < tiling.columns) Affine<T>::prefetch(tensors, strip.channel);
  begin_kernel();

#pragma unroll 4
  for (int step = 0; step < strip.steps; ++step)
    copy_async(shared_address(held + step * blockDim.x), strip.x + step * strip.x_step);
  commit_copies();
  Exchange::await_peers();
  wait_for_copies<0>();

  ChannelSums<T, kLanes> sums(strip.steps > 0 ? held[0] : Vector<T>{});
#pragma unroll 2
  for (int step = 1; step < strip.steps; ++step) sums.add(Vector<T>(held[step * blockDim.x]));
  tile.put(tiling, strip, sums);
  const auto affine = Affine<T>::load(tensors, strip.channel);
  Exchange::template find_scales<kLanes>(tiling, tile, groups);
  __syncthreads();

  const Normaliser<T, kLanes> normaliser(strip, affine, groups);
#pragma unroll 1
  for (int step = 0; step < strip.steps; ++step) {
    normaliser.write(Vector<T>(held[step * blockDim.x]), tiling.problem.activation,
                     strip.result + step * strip.result_step);
  }
}

template <class Exchange>
std::unique_ptr<Kernel> prepare_resident_group_norm(std::string_view name, DType dtype, const GroupNormTiling& tiling) {
  return dispatch_float(dtype, [&]<class T>(T) {
    return make_kernel(name, [=](const Launch& launch) {
      launch_clusters(group_norm_resident<T, Exchange>, tiling.grid(), tiling.chunks, tiling.block(),
                      tiling.tile_bytes(), stream_of(launch.queue), tiling, NormTensors<T>(launch));
    });
  });
}

}  // namespace headrace::cuda

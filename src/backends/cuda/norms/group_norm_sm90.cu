// The one-launch group norm for slabs that a cluster shares: each block writes its moments into all the others.
#include "backends/cuda/hopper.cuh"
#include "backends/cuda/norms/group_norm_resident.cuh"

namespace headrace::cuda {
namespace {

struct WithinCluster {
  // A block's shared memory may be written only once that block has started.
  __device__ static void announce() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
  __device__ static void await_peers() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  template <int kLanes>
  __device__ __forceinline__ static void find_scales(const GroupNormTiling& tiling, const TileMoments& tile,
                                                     GroupScale* groups) {
    __shared__ Moments of_chunk[kMostSlabGroups][kMostClusterBlocks];
    tile.merge<kLanes>(tiling, [&](int group, const Moments& moments) {
      const int peer = threadIdx.x % kWarpSize;
      if (peer < tiling.chunks)
        *static_cast<Moments*>(__cluster_map_shared_rank(&of_chunk[group][rank_in_cluster()], peer)) = moments;
    });
    sync_cluster();
    for_each_group(tiling, [&](int group) {
      const Moments moments = merge_moments(tiling.chunks, [&](int chunk) { return of_chunk[group][chunk]; });
      if (threadIdx.x % kWarpSize == 0) groups[group] = GroupScale::of(moments, tiling.problem.epsilon);
    });
  }
};

}  // namespace

std::unique_ptr<Kernel> prepare_clustered_group_norm(DType dtype, const GroupNormTiling& tiling) {
  return prepare_resident_group_norm<WithinCluster>("group_norm_cluster", dtype, tiling);
}

}  // namespace headrace::cuda

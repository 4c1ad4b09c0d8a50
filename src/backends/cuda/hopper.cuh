// Typed wrappers of Hopper's transaction barriers, tensor copies (TMA) and register reallocation, for *_sm90.cu files.
// Shared memory, barriers included, is addressed by 32-bit byte offsets (shared_address).
#pragma once

#include <cuda.h>

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/wgmma.cuh"

namespace headrace::cuda {

constexpr int kWarpgroupThreads = 128;
// The widest swizzle repeats after this many bytes, so tiles start on multiples of it.
constexpr int kTileAlignmentBytes = 1024;

// The warpgroup's index, in a form that the compiler knows to be the same in all lanes.
__device__ __forceinline__ int warpgroup_index() {
  return __shfl_sync(0xffffffffU, static_cast<int>(threadIdx.x) / kWarpgroupThreads, 0);
}

// True in one lane of a converged warp.
__device__ __forceinline__ bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Move registers between warpgroups. All of a warpgroup's threads call them, with a multiple of 8 from 24 to 256.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ __forceinline__ int rank_in_cluster() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// A barrier over all threads of the cluster. A block must not exit while another may still write to it.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Eight bytes of shared memory. A phase ends when all its arrivals and all the bytes it expects have come.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  // One thread initialises; then fence_barrier_init and a block-wide barrier come before any use.
  __device__ __forceinline__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // Arrives at the barrier that has the same address in another block of the cluster, or in this one.
  __device__ __forceinline__ void arrive_in_block(int rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }
  // A tensor copy always counts its whole box, also the part that lies outside the tensor.
  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Waits for the end of the phase with this parity. The first phase is even; on a new barrier, wait(1) returns at
  // once.
  __device__ __forceinline__ void wait(uint32_t parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
  // The barrier that lies `index` places further on.
  __device__ __forceinline__ Barrier operator[](uint32_t index) const { return {address + index * kBytes}; }
};

__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Makes this thread's ordinary writes to shared memory visible to later tensor copies and wgmma. A barrier follows it.
__device__ __forceinline__ void fence_shared_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// `map` is a __grid_constant__ kernel parameter, here and below.
__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

#define HEADRACE_COORDINATES_2 "r"(at[0]), "r"(at[1])
#define HEADRACE_COORDINATES_3 HEADRACE_COORDINATES_2, "r"(at[2])
#define HEADRACE_COORDINATES_4 HEADRACE_COORDINATES_3, "r"(at[3])
#define HEADRACE_COORDINATES_5 HEADRACE_COORDINATES_4, "r"(at[4])

// clang-format off
#define HEADRACE_LOAD_BOX_AS(rank, coordinates, modifier, last_operand)                                              \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes" modifier        \
               " [%0], [%1, " coordinates "], [%2]" last_operand ";"                                                 \
               :: "r"(to_shared), "l"(&map), "r"(arrived.address), "h"(static_cast<uint16_t>((1 << kBlocks) - 1)), \
                  HEADRACE_COORDINATES_##rank : "memory")
#define HEADRACE_LOAD_BOX(rank, coordinates)                                                    \
  if constexpr (kRank == (rank) && kBlocks == 1) HEADRACE_LOAD_BOX_AS(rank, coordinates, "", ""); \
  if constexpr (kRank == (rank) && kBlocks > 1) HEADRACE_LOAD_BOX_AS(rank, coordinates, ".multicast::cluster", ", %3")
// clang-format on

// One thread starts the copy of the box at `at`, innermost axis first. What lies outside the tensor reads as zero.
// With kBlocks above 1, one read serves that many blocks of the cluster: each gets the box, and its barrier the bytes.
template <int kBlocks = 1, int kRank>
__device__ __forceinline__ void load_box(uint32_t to_shared, const CUtensorMap& map, Barrier arrived,
                                         const int (&at)[kRank]) {
  static_assert(kRank >= 2 && kRank <= 5);
  HEADRACE_LOAD_BOX(2, "{%4,%5}");
  HEADRACE_LOAD_BOX(3, "{%4,%5,%6}");
  HEADRACE_LOAD_BOX(4, "{%4,%5,%6,%7}");
  HEADRACE_LOAD_BOX(5, "{%4,%5,%6,%7,%8}");
}

#define HEADRACE_STORE_BOX(rank, coordinates)                                                    \
  if constexpr (kRank == rank)                                                                   \
  asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group [%0, " coordinates \
               "], [%1];" ::"l"(&map),                                                           \
               "r"(from_shared), HEADRACE_COORDINATES_##rank                                     \
               : "memory")

// The reverse of load_box. What lies outside the tensor is not written.
template <int kRank>
__device__ __forceinline__ void store_box(const CUtensorMap& map, uint32_t from_shared, const int (&at)[kRank]) {
  static_assert(kRank >= 2 && kRank <= 5);
  HEADRACE_STORE_BOX(2, "{%2,%3}");
  HEADRACE_STORE_BOX(3, "{%2,%3,%4}");
  HEADRACE_STORE_BOX(4, "{%2,%3,%4,%5}");
  HEADRACE_STORE_BOX(5, "{%2,%3,%4,%5,%6}");
}

#undef HEADRACE_STORE_BOX
#undef HEADRACE_LOAD_BOX
#undef HEADRACE_LOAD_BOX_AS
#undef HEADRACE_COORDINATES_5
#undef HEADRACE_COORDINATES_4
#undef HEADRACE_COORDINATES_3
#undef HEADRACE_COORDINATES_2

// Closes the group of store_box calls that this thread has made since the last call.
__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's groups still read shared memory. Needed before reuse and before exit.
template <int kPending>
__device__ __forceinline__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The reverse of load_matrices.
__device__ __forceinline__ void store_matrices(uint32_t row_address, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row_address), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// Where byte `offset` of an aligned tile with rows of kRowBytes (32, 64 or 128) lies, under the swizzle of that width.
template <int kRowBytes>
__device__ __forceinline__ uint32_t swizzled(uint32_t offset) {
  return offset ^ ((offset >> 3) & (kRowBytes - 16));
}

}  // namespace headrace::cuda

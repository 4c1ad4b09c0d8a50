// The Hopper instructions that only products and convolutions use, and their ring of shared-memory stages.
#pragma once

#include <concepts>

#include "backends/cuda/hopper.cuh"

namespace headrace::cuda {

// A block is one warpgroup whose first thread starts the copies, and two that multiply.
constexpr int kConsumerGroups = 2;
constexpr int kSpecialisedThreads = (1 + kConsumerGroups) * kWarpgroupThreads;
constexpr int kWarpgroupWarps = 4;
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;
constexpr int kHopperSharedBytes = 227 * 1024;

// A cursor into as many stages as fit in kRoomBytes of shared memory. The producer and each consumer move their own.
template <int kStageBytes, int kRoomBytes = kHopperSharedBytes>
class StageRing {
 public:
  static constexpr int kStages = (kRoomBytes - kTileAlignmentBytes) / (kStageBytes + 2 * Barrier::kBytes);
  static constexpr int kSharedBytes = kTileAlignmentBytes + kStages * (kStageBytes + 2 * Barrier::kBytes);

  __device__ __forceinline__ explicit StageRing(const void* shared)
      : base_((shared_address(shared) + kTileAlignmentBytes - 1) / kTileAlignmentBytes * kTileAlignmentBytes) {}

  // By one thread, before a barrier of the block or cluster. A stage is free once `readers` warps have left it.
  __device__ __forceinline__ void init(int readers) const {
    for (int stage = 0; stage < kStages; ++stage) {
      barriers()[stage].init(1);
      barriers()[kStages + stage].init(readers);
    }
    fence_barrier_init();
  }

  __device__ __forceinline__ uint32_t address() const { return base_ + stage_ * kStageBytes; }
  __device__ __forceinline__ Barrier filled() const { return barriers()[stage_]; }
  __device__ __forceinline__ Barrier freed() const { return barriers()[kStages + stage_]; }
  __device__ __forceinline__ void wait_until_filled() const { filled().wait(parity_); }
  __device__ __forceinline__ void wait_until_free() const { freed().wait(parity_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++stage_ < kStages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  __device__ __forceinline__ void skip(uint32_t stages) {
    stage_ += stages;
    parity_ ^= stage_ / kStages % 2;
    stage_ %= kStages;
  }

 private:
  __device__ __forceinline__ Barrier barriers() const { return {base_ + kStages * kStageBytes}; }

  uint32_t base_, stage_ = 0, parity_ = 0;
};

// Copies one tap of successive windows through a window map. `at` is the first channel and the start of the first
// window: x, y and image.
__device__ __forceinline__ void load_windows(uint32_t to_shared, const CUtensorMap& map, Barrier arrived,
                                             const int (&at)[4], uint16_t tap_x, uint16_t tap_y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};" ::"r"(to_shared),
      "l"(&map), "r"(arrived.address), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(tap_x), "h"(tap_y)
      : "memory");
}

// wgmma<float>: sums[64 x N] += a[64 x 8] b[8 x N] in TF32. The other two arguments count on from N / 2.
// clang-format off
#define HEADRACE_WGMMA_TF32(n, a_bits, b_bits)                                                               \
  template <std::same_as<float> T>                                                                           \
  __device__ __forceinline__ void wgmma(float (&sums)[(n) / 2], MatrixDescriptor a, MatrixDescriptor b) {    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k8.f32.tf32.tf32 {%0,%1,%2,%3"                      \
                 HEADRACE_SUMS_##n(HEADRACE_SUM_NAMES) "}, %" #a_bits ", %" #b_bits ", 1, 1, 1;"             \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                \
                   HEADRACE_SUMS_##n(HEADRACE_SUM_OPERANDS)                                                  \
                 : "l"(a.bits()), "l"(b.bits()));                                                            \
  }

HEADRACE_WGMMA_TF32(64, 32, 33)
HEADRACE_WGMMA_TF32(96, 48, 49)
HEADRACE_WGMMA_TF32(128, 64, 65)
HEADRACE_WGMMA_TF32(160, 80, 81)
HEADRACE_WGMMA_TF32(256, 128, 129)
#undef HEADRACE_WGMMA_TF32
// clang-format on

}  // namespace headrace::cuda

// An LSTM's recurrence in one launch, with its weight in registers throughout; float32. A cluster of eight blocks runs
// a sequence, and each block writes its share of the hidden state into the shared memory of all eight. Bound by the
// latency of a step: one pass over shared memory, a few shuffles, and the cluster's barrier.
#include "backends/cuda/hopper.cuh"
#include "backends/cuda/signals/lstm_problem.cuh"

namespace headrace::cuda {
namespace {

constexpr int kSize = kLargestClusterLstm;
constexpr int kBlocks = 8;
// These lanes share a unit. Each holds its four gates' weights for every sixteenth quad of the hidden state.
constexpr int kUnitLanes = 16;
constexpr int kLaneQuads = kSize / kUnitLanes / 4;
constexpr int kThreads = kSize / kBlocks * kUnitLanes;

__device__ __forceinline__ void store_in_block(int rank, uint32_t address, float value) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; st.shared::cluster.f32 [remote], %2; }" ::"r"(
          address),
      "r"(rank), "f"(value)
      : "memory");
}

__global__ void __launch_bounds__(kThreads, 1) lstm_cluster(const __grid_constant__ LstmProblem p) {
  // A step reads one of the two, and writes the other.
  __shared__ __align__(16) float hidden[2][kSize];
  const LstmSequence sequence(p, blockIdx.x / kBlocks);
  const int part = threadIdx.x % kUnitLanes;
  const int unit = (rank_in_cluster() * kThreads + threadIdx.x) / kUnitLanes;
  const bool exists = unit < p.size;  // The states of the others stay zero.
  const auto depth_of = [&](int i) { return (i / 4 * kUnitLanes + part) * 4 + i % 4; };
  begin_kernel();

  float weights[4][4 * kLaneQuads];
#pragma unroll
  for (int gate = 0; gate < 4; ++gate) {
#pragma unroll
    for (int i = 0; i < 4 * kLaneQuads; ++i) {
      weights[gate][i] = exists && depth_of(i) < p.size ? sequence.weight(gate, unit, depth_of(i)) : 0;
    }
  }
  // The first four lanes each bring one gate's bias and input to the sum.
  const bool brings = exists && part < 4;
  const float bias = brings ? sequence.bias(part, unit) : 0;
  float input = brings ? sequence.input(0, part, unit) : 0;
  float cell = exists ? sequence.first_cell(unit) : 0;
  if (threadIdx.x < kSize) hidden[0][threadIdx.x] = threadIdx.x < p.size ? sequence.first_hidden(threadIdx.x) : 0;
  sync_cluster();

#pragma unroll 1
  for (int64_t done = 0; done < p.steps; ++done) {
    float gates[4] = {};
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad) {
      float state[4];
      load_floats(&hidden[done & 1][depth_of(4 * quad)], state);
#pragma unroll
      for (int i = 0; i < 16; ++i) gates[i % 4] += weights[i % 4][4 * quad + i / 4] * state[i / 4];
    }
#pragma unroll
    for (int gate = 0; gate < 4; ++gate) gates[gate] += part == gate ? input + bias : 0;
    add_over_lanes<kUnitLanes>(gates);
    const float state = advance_cell(gates, cell);
    if (part < kBlocks) store_in_block(part, shared_address(&hidden[~done & 1][unit]), state);
    // Global memory is touched between the barrier's halves, where the arrival does not have to wait for it.
    asm volatile("barrier.cluster.arrive;" ::: "memory");
    if (exists && part == 0) sequence.hidden(done, unit) = state;
    if (brings && done + 1 < p.steps) input = sequence.input(done + 1, part, unit);
    asm volatile("barrier.cluster.wait;" ::: "memory");
  }
  if (exists && part == 0) sequence.last_cell(unit) = cell;
}

}  // namespace

void launch_lstm_cluster(const LstmProblem& problem, cudaStream_t stream) {
  launch_clusters(lstm_cluster, problem.batch * problem.direction_count * kBlocks, kBlocks, kThreads, 0, stream,
                  problem);
}

}  // namespace headrace::cuda

// An Lstm as its kernels see it. A sequence is one direction of one sample.
#pragma once

#include "backends/cuda/elements.cuh"
#include "backends/cuda/launch.cuh"

namespace headrace::cuda {

struct LstmDirection {
  const float *gates, *weight, *bias, *hidden, *cell;
  int64_t gates_step_stride, gates_batch_stride, weight_stride, hidden_stride, cell_stride;
  bool reversed;
};

struct LstmProblem {
  LstmDirection directions[2];
  int direction_count;
  int64_t steps, batch, size;
  int64_t gate_starts[4];  // Of the input, forget, cell and output gates.
  float* result;
  int64_t result_step_stride, result_batch_stride;
};

class LstmSequence {
 public:
  __device__ __forceinline__ LstmSequence(const LstmProblem& p, unsigned index)
      : p_(p), direction_(index % p.direction_count), sample_(index / p.direction_count) {}

  __device__ __forceinline__ float weight(int gate, int64_t unit, int64_t depth) const {
    return own().weight[(p_.gate_starts[gate] + unit) * own().weight_stride + depth];
  }
  __device__ __forceinline__ float bias(int gate, int64_t unit) const {
    return own().bias != nullptr ? own().bias[p_.gate_starts[gate] + unit] : 0;
  }
  // After `done` steps, here and below.
  __device__ __forceinline__ float input(int64_t done, int gate, int64_t unit) const {
    return own()
        .gates[step(done) * own().gates_step_stride + sample_ * own().gates_batch_stride + p_.gate_starts[gate] + unit];
  }
  __device__ __forceinline__ float& hidden(int64_t done, int64_t unit) const { return result(step(done), unit); }
  __device__ __forceinline__ float& last_cell(int64_t unit) const { return result(p_.steps, unit); }
  __device__ __forceinline__ float first_hidden(int64_t unit) const {
    return own().hidden != nullptr ? own().hidden[sample_ * own().hidden_stride + unit] : 0;
  }
  __device__ __forceinline__ float first_cell(int64_t unit) const {
    return own().cell != nullptr ? own().cell[sample_ * own().cell_stride + unit] : 0;
  }

 private:
  __device__ __forceinline__ const LstmDirection& own() const { return p_.directions[direction_]; }
  __device__ __forceinline__ int64_t step(int64_t done) const { return own().reversed ? p_.steps - 1 - done : done; }
  __device__ __forceinline__ float& result(int64_t row, int64_t unit) const {
    return p_.result[row * p_.result_step_stride + sample_ * p_.result_batch_stride + direction_ * p_.size + unit];
  }

  const LstmProblem& p_;
  int direction_;
  int64_t sample_;
};

// Gives each of kLanes neighbouring lanes the sums of all of them.
template <int kLanes>
__device__ __forceinline__ void add_over_lanes(float (&gates)[4]) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& gate : gates) gate += __shfl_xor_sync(kWholeWarp, gate, distance);
  }
}

// Updates the cell, and returns the hidden state.
__device__ __forceinline__ float advance_cell(const float (&gates)[4], float& cell) {
  cell = sigmoid(gates[1]) * cell + sigmoid(gates[0]) * tanhf(gates[2]);
  return sigmoid(gates[3]) * tanhf(cell);
}

constexpr int64_t kLargestClusterLstm = 256;
void launch_lstm_cluster(const LstmProblem& problem, cudaStream_t stream);

}  // namespace headrace::cuda

// The choice of an LSTM's kernel, and the one that takes any size on any GPU: one launch, in which a block runs a
// sequence and keeps its states in the result; float32. Bound by one SM reading the weight from L2 at each step.
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/signals/lstm_problem.cuh"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 1024;

// A warp takes one unit at a time.
__global__ void __launch_bounds__(kThreads) lstm_block(const __grid_constant__ LstmProblem p) {
  const LstmSequence sequence(p, blockIdx.x);
  const int lane = threadIdx.x % kWarpSize;
  begin_kernel();
  for (int64_t done = 0; done < p.steps; ++done) {
    for (int64_t unit = threadIdx.x / kWarpSize; unit < p.size; unit += kThreads / kWarpSize) {
      float gates[4] = {};
      float cell = 0;
      if (lane == 0) {
#pragma unroll
        for (int gate = 0; gate < 4; ++gate) gates[gate] = sequence.input(done, gate, unit) + sequence.bias(gate, unit);
        cell = done == 0 ? sequence.first_cell(unit) : sequence.last_cell(unit);
      }
#pragma unroll 4
      for (int64_t depth = lane; depth < p.size; depth += kWarpSize) {
        const float state = done == 0 ? sequence.first_hidden(depth) : sequence.hidden(done - 1, depth);
#pragma unroll
        for (int gate = 0; gate < 4; ++gate) gates[gate] += sequence.weight(gate, unit, depth) * state;
      }
      add_over_lanes<kWarpSize>(gates);
      if (lane == 0) {
        sequence.hidden(done, unit) = advance_cell(gates, cell);
        sequence.last_cell(unit) = cell;
      }
    }
    __syncthreads();
  }
}

LstmProblem describe(const Lstm& op, const KernelSpec& spec) {
  const int64_t size = spec.operands[Lstm::kWeight]->shape[1];
  LstmProblem p{
      .direction_count = static_cast<int>(spec.result.shape[2] / size),
      .steps = spec.result.shape[0] - 1,
      .batch = spec.result.shape[1],
      .size = size,
      .gate_starts = {op.input_gate * size, op.forget_gate * size, op.cell_gate * size, op.output_gate * size},
      .result_step_stride = spec.result.strides[0],
      .result_batch_stride = spec.result.strides[1]};
  for (int i = 0; i < p.direction_count; ++i) {
    const auto stride = [&](Lstm::Operand which, size_t axis = 0) {
      const std::optional<Layout>& layout = spec.operands[Lstm::operand(i, which)];
      return layout ? layout->strides[axis] : 0;
    };
    p.directions[i] = {.gates_step_stride = stride(Lstm::kGates),
                       .gates_batch_stride = stride(Lstm::kGates, 1),
                       .weight_stride = stride(Lstm::kWeight),
                       .hidden_stride = stride(Lstm::kHidden),
                       .cell_stride = stride(Lstm::kCell),
                       .reversed = i > 0 || op.reversed};
  }
  return p;
}

LstmProblem bind(LstmProblem p, const Launch& launch) {
  for (int i = 0; i < p.direction_count; ++i) {
    const auto address = [&](Lstm::Operand which) {
      return static_cast<const float*>(launch.operands[Lstm::operand(i, which)]);
    };
    LstmDirection& direction = p.directions[i];
    direction.gates = address(Lstm::kGates);
    direction.weight = address(Lstm::kWeight);
    direction.bias = address(Lstm::kBias);
    direction.hidden = address(Lstm::kHidden);
    direction.cell = address(Lstm::kCell);
  }
  p.result = static_cast<float*>(launch.result);
  return p;
}

}  // namespace

std::unique_ptr<Kernel> prepare(const Lstm& op, const KernelSpec& spec, const DeviceInfo& device) {
  const LstmProblem p = describe(op, spec);
  if (device.hopper && p.size <= kLargestClusterLstm) {
    return make_kernel("lstm_cluster",
                       [=](const Launch& launch) { launch_lstm_cluster(bind(p, launch), stream_of(launch.queue)); });
  }
  return make_kernel("lstm_block", [=](const Launch& launch) {
    launch_kernel(lstm_block, p.batch * p.direction_count, kThreads, 0, stream_of(launch.queue), bind(p, launch));
  });
}

}  // namespace headrace::cuda

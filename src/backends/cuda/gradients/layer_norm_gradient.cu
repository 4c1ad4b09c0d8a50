// The gradient of a layer norm's x, with the residual fused; float32 arithmetic. A team holds aligned rows in
// registers, so there is one read of each operand and one write: bound by memory, or when small by its latency. Other
// rows are read three times, element by element.
#include "backends/cuda/gradients/gradients.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/norms/norm_tensors.cuh"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

// Widths of 320, 640 and 1280 then fill teams of 8, 16 and 32 exactly.
constexpr int kVectorsInThread = 5;
constexpr int kLeastBlockThreads = 128;

template <class T>
struct Problem {
  int64_t rows, width, x_stride, dy_stride, residual_stride, result_stride;
  float epsilon;
  bool centered;
  int team_size;
  const T *x, *dy, *residual;  // The last may be null, as may the weight.
  const void* weight;
  T* result;
};

template <class T, class W, int kLanes>
struct Piece {
  using Packed = Vector<T, kLanes>;
  Packed x, dy;
  ChannelValues<W, kLanes> weight;
  Packed residual;

  __device__ __forceinline__ static Piece load(const Problem<T>& problem, int64_t row, int64_t channel) {
    Piece piece{Packed::load(problem.x + row * problem.x_stride + channel),
                Packed::load(problem.dy + row * problem.dy_stride + channel),
                ChannelValues<W, kLanes>::load(problem.weight, channel, 1),
                {}};
    if (problem.residual != nullptr)
      piece.residual = Packed::load(problem.residual + row * problem.residual_stride + channel);
    return piece;
  }

  // x less its mean, and the gradient of the normalised x.
  __device__ __forceinline__ void unpack(float mean, float (&centred)[kLanes], float (&dn)[kLanes]) const {
    float weights[kLanes];
    x.unpack(centred);
    dy.unpack(dn);
    weight.unpack(weights);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      centred[i] -= mean;
      dn[i] *= weights[i];
    }
  }
};

struct RowSums {
  float squares, dn, products;

  __device__ RowSums operator+(const RowSums& other) const {
    return {squares + other.squares, dn + other.dn, products + other.products};
  }
};

template <class T, class W, bool kHolds>
__global__ void __launch_bounds__(kTeamBlockThreads) layer_norm_gradient(const __grid_constant__ Problem<T> problem) {
  constexpr int kLanes = kHolds ? kVectorLanes<T> : 1;
  using Own = Piece<T, W, kLanes>;
  const Team team(problem.team_size);
  const int64_t row = team.number();
  // Teams past the last row still take part in the block's barriers.
  const int64_t width = row < problem.rows ? problem.width : 0;
  const float share = 1 / static_cast<float>(problem.width);
  Own held[kHolds ? kVectorsInThread : 1] = {};
  const auto for_each_piece = [&](auto visit) {
    if constexpr (kHolds) {
#pragma unroll
      for (int i = 0; i < kVectorsInThread; ++i) {
        const int channel = (i * team.size() + team.member()) * kLanes;
        if (channel < width) visit(held[i], channel);
      }
    } else {
      for (int64_t channel = team.member(); channel < width; channel += team.size()) {
        visit(Own::load(problem, row, channel), channel);
      }
    }
  };
  begin_kernel();
  if constexpr (kHolds) for_each_piece([&](Own& piece, int channel) { piece = Own::load(problem, row, channel); });

  float centred[kLanes], dn[kLanes];
  float total = 0;
  for_each_piece([&](const Own& piece, int64_t) {
    piece.x.unpack(centred);
    float sum = 0;
    for (const float value : centred) sum += value;
    total += sum;
  });
  const float mean = problem.centered ? team.sum(total) * share : 0;

  RowSums sums{};
  for_each_piece([&](const Own& piece, int64_t) {
    piece.unpack(mean, centred, dn);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sums = sums + RowSums{centred[i] * centred[i], dn[i], dn[i] * centred[i]};
  });
  sums = team.reduce(sums, Plus{});
  const float scale = rsqrtf(sums.squares * share + problem.epsilon);
  const float mean_dn = problem.centered ? sums.dn * share : 0;
  const float slope = sums.products * share * scale * scale;

  for_each_piece([&](const Own& piece, int64_t channel) {
    float dx[kLanes];
    piece.unpack(mean, centred, dn);
    piece.residual.unpack(dx);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) dx[i] += (dn[i] - mean_dn - centred[i] * slope) * scale;
    store_floats(problem.result + row * problem.result_stride + channel, dx);
  });
}

}  // namespace

std::unique_ptr<Kernel> prepare(const LayerNormGradient& op, const KernelSpec& spec, const DeviceInfo& device) {
  using Op = LayerNormGradient;
  const Shape& shape = spec.result.shape;
  const auto stride = [&](size_t operand) { return spec.operands[operand] ? spec.operands[operand]->strides[0] : 0; };
  return dispatch_norm(spec.result.dtype, has_wide_affine(spec, Op::kWeight, 1), [&]<class T, class W>(T, W) {
    const int64_t vectors = ceil_div(shape[1], kVectorLanes<T>);
    const bool holds = all_have_vector_rows(spec) && vectors <= kVectorsInThread * kTeamBlockThreads;
    // Few rows are spread over more threads, whose chains of instructions are then shorter.
    const int64_t vectors_in_thread =
        std::min<int64_t>(ceil_div(shape[0] * vectors, device.sm_count * kLeastBlockThreads), kVectorsInThread);
    const Problem<T> unbound{shape[0],
                             shape[1],
                             stride(Op::kX),
                             stride(Op::kDy),
                             stride(Op::kResidual),
                             spec.result.strides[0],
                             op.epsilon,
                             op.centered,
                             team_size_for(vectors, vectors_in_thread)};
    const int threads = std::max(unbound.team_size, kLeastBlockThreads);
    const auto kernel = holds ? layer_norm_gradient<T, W, true> : layer_norm_gradient<T, W, false>;
    return make_kernel(holds ? "layer_norm_gradient_registers" : "layer_norm_gradient_general",
                       [=](const Launch& launch) {
                         Problem<T> problem = unbound;
                         problem.x = static_cast<const T*>(launch.operands[Op::kX]);
                         problem.dy = static_cast<const T*>(launch.operands[Op::kDy]);
                         problem.weight = launch.operands[Op::kWeight];
                         problem.residual = static_cast<const T*>(launch.operands[Op::kResidual]);
                         problem.result = static_cast<T*>(launch.result);
                         launch_kernel(kernel, blocks_for(problem.rows * problem.team_size, threads), threads, 0,
                                       stream_of(launch.queue), problem);
                       });
  });
}

}  // namespace headrace::cuda

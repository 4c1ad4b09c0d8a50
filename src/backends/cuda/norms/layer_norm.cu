// Layer norm or RMS norm with its weight, bias and activation, on rows of whole aligned vectors; float32 statistics.
// A team holds its row in registers and takes the variance about the true mean, so there is one read and one write of
// each element: memory-bound when large, and at a UNet's sizes bound by the latency of that one read.
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/norms/norm_tensors.cuh"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

// Widths of 320, 640 and 1280 then fill teams of 8, 16 and 32 exactly.
constexpr int kVectorsOfShortRows = 5;
// And so do 1536 and 3072 those of 32 and 64. Such rows come in tensors that are bound by memory, so their threads load
// the weight and bias late, which leaves registers for more of x to be in flight.
constexpr int kVectorsOfLongRows = 6;
// Smaller blocks than other teams' spread a few hundred rows over more of the GPU.
constexpr int kLeastBlockThreads = 128;

template <class T, class W, bool kActivates, bool kIsLong>
__global__ void __launch_bounds__(kTeamBlockThreads, kIsLong ? 3 : 2)
    layer_norm(NormProblem problem, int team_size, NormTensors<T> tensors) {
  constexpr int kLanes = kVectorLanes<T>;
  constexpr int kVectorsInThread = kIsLong ? kVectorsOfLongRows : kVectorsOfShortRows;
  using Own = Affine<W, kLanes>;
  constexpr bool kHoldsAffine = !kIsLong && sizeof(W) == sizeof(T);  // A wider one would take too many registers.
  const Team team(team_size);
  // Teams past the last row still take part in the block's barriers.
  const int width = team.number() < problem.images ? static_cast<int>(problem.group_channels) : 0;
  const auto for_each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kVectorsInThread; ++i) {
      const int channel = (i * team.size() + team.member()) * kLanes;
      if (channel < width) visit(i, channel);
    }
  };
  // The product before leaves its last rows in the cache, and the one after starts with the first.
  const int64_t row = kIsLong ? problem.images - 1 - team.number() : team.number();
  const T* x = tensors.x + row * problem.x.image;
  T* result = tensors.result + row * problem.result.image;
  const float share = 1 / static_cast<float>(problem.group_channels);
  if (team.number() == 0) for_each_vector([&](int, int channel) { Own::prefetch(tensors, channel); });
  begin_kernel();

  Vector<T> packed[kVectorsInThread] = {};
  Own affines[kVectorsInThread] = {};
  for_each_vector([&](int i, int channel) { packed[i] = Vector<T>::load(x + channel); });
  if constexpr (kHoldsAffine) for_each_vector([&](int i, int channel) { affines[i] = Own::load(tensors, channel); });

  // One sum for each lane keeps the chains of dependent additions short.
  const auto team_mean = [&](auto term) {
    float sums[kLanes] = {};
    for_each_vector([&](int i, int) {
      float values[kLanes];
      packed[i].unpack(values);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(values[lane]);
    });
    float total = 0;
    for (const float sum : sums) total += sum;
    return team.sum(total) * share;
  };
  const float mean = problem.centered ? team_mean([](float value) { return value; }) : 0;
  const float scale = problem.scale(team_mean([&](float value) { return (value - mean) * (value - mean); }));

  for_each_vector([&](int i, int channel) {
    float values[kLanes], weights[kLanes], biases[kLanes];
    packed[i].unpack(values);
    if constexpr (!kHoldsAffine) affines[i] = Own::load(tensors, channel);
    affines[i].weight.unpack(weights);
    affines[i].bias.unpack(biases);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane)
      values[lane] = (values[lane] - mean) * scale * weights[lane] + biases[lane];
    if constexpr (kActivates) activate(problem.activation, values);
    store_floats(result + channel, values);
  });
}

}  // namespace

std::unique_ptr<Kernel> prepare(const LayerNorm& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const Layout& x = *spec.operands[LayerNorm::kX];
  const NormProblem problem{.images = x.shape[0],
                            .positions = 1,
                            .groups = 1,
                            .group_channels = x.shape[1],
                            .x = {x.strides[0], 0},
                            .result = {spec.result.strides[0], 0},
                            .epsilon = op.epsilon,
                            .centered = op.centered,
                            .activation = op.activation,
                            .unit_length = op.unit_length,
                            .wide_affine = has_wide_affine(spec, LayerNorm::kWeight, 2)};
  const int64_t vectors = x.shape[1] * size_bytes(x.dtype) / kVectorBytes;
  if (!all_have_vector_rows(spec) || vectors > kVectorsOfShortRows * kTeamBlockThreads) {
    return prepare_general_norm("layer_norm_general", x.dtype, problem);
  }
  const bool activates = op.activation != Activation::kNone;
  const bool is_long = vectors > kVectorsOfShortRows * kWarpSize && !activates;
  const int team_size = team_size_for(vectors, is_long ? kVectorsOfLongRows : kVectorsOfShortRows);
  const int threads = std::max(team_size, kLeastBlockThreads);
  return dispatch_norm(x.dtype, problem.wide_affine, [&]<class T, class W>(T, W) {
    const auto kernel = is_long     ? layer_norm<T, W, false, true>
                        : activates ? layer_norm<T, W, true, false>
                                    : layer_norm<T, W, false, false>;
    return make_kernel("layer_norm_registers", [=](const Launch& launch) {
      launch_kernel(kernel, blocks_for(problem.images * team_size, threads), threads, 0, stream_of(launch.queue),
                    problem, team_size, NormTensors<T>(launch));
    });
  });
}

}  // namespace headrace::cuda

// A norm, its weight, bias and activation, for any sizes and alignment; float32 statistics.
// A team reads its group element by element three times: for the mean, for the variance about it, and to write.
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/norms/norm_tensors.cuh"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

constexpr int kElementsInThread = 8;

template <class T, class W>
__global__ void __launch_bounds__(kTeamBlockThreads)
    general_norm(NormProblem problem, Divisor groups, Divisor group_channels, int team_size, NormTensors<T> tensors) {
  begin_kernel();
  const Team team(team_size);
  int64_t image = team.number();
  const int64_t group = groups.divide(image);
  const int64_t first_channel = group * problem.group_channels;
  // Teams past the last image still take part in the block's barriers.
  const int64_t elements = image < problem.images ? problem.positions * problem.group_channels : 0;
  const auto for_each_element = [&](auto visit) {
#pragma unroll 2
    for (int64_t i = team.member(); i < elements; i += team.size()) {
      int64_t position = i;
      const int64_t channel = first_channel + group_channels.divide(position);
      visit(to_float(tensors.x[image * problem.x.image + position * problem.x.position + channel]), position, channel);
    }
  };
  // Calls visit on a team's share of the elements, or of the strips whose moments are given.
  const auto for_each_part = [&](auto visit) {
    if (problem.work != NormWork::kNormalise)
      return for_each_element([&](float x, int64_t, int64_t) { visit(Moments{1, x, 0}); });
    for (int strip = team.member(); elements > 0 && strip < problem.moments.strips; strip += team.size()) {
      visit(problem.moments.load(tensors.moments, image, strip, group));
    }
  };

  float counted = 0;
  float total = 0;
  if (problem.centered) {
    for_each_part([&](const Moments& part) {
      counted += part.count;
      total += part.count * part.mean;
    });
  }
  const float count = problem.work == NormWork::kNormalise ? team.sum(counted) : static_cast<float>(elements);
  const float rough_mean = team.sum(total) / count;
  // The differences sum to what rounding took from the first mean.
  float differences = 0;
  float squares = 0;
  for_each_part([&](const Moments& part) {
    const float difference = part.mean - rough_mean;
    differences += part.count * difference;
    squares += part.squared_deviations + part.count * difference * difference;
  });
  const float correction = problem.centered ? team.sum(differences) / count : 0;
  const float variance = relu(team.sum(squares) / count - correction * correction);
  if (problem.work == NormWork::kMeasure) {
    if (elements == 0 || team.member() != 0) return;
    problem.moments.store(reinterpret_cast<float*>(tensors.result), image, group,
                          {count, rough_mean + correction, count * variance});
    return;
  }
  const float scale = problem.scale(variance);

  for_each_element([&](float x, int64_t position, int64_t channel) {
    const auto affine = Affine<W, 1>::load(tensors, channel);
    float weight[1], bias[1];
    affine.weight.unpack(weight);
    affine.bias.unpack(bias);
    const float y = (x - rough_mean - correction) * scale * weight[0] + bias[0];
    tensors.result[image * problem.result.image + position * problem.result.position + channel] =
        from_float<T>(activate(problem.activation, y));
  });
}

}  // namespace

std::unique_ptr<Kernel> prepare_general_norm(std::string_view name, DType dtype, const NormProblem& problem) {
  const int team_size = team_size_for(problem.positions * problem.group_channels, kElementsInThread);
  return dispatch_norm(dtype, problem.wide_affine, [&]<class T, class W>(T, W) {
    return make_kernel(name, [=](const Launch& launch) {
      launch_teams(general_norm<T, W>, problem.images * problem.groups, team_size, launch.queue, problem,
                   Divisor(problem.groups), Divisor(problem.group_channels), team_size, NormTensors<T>(launch));
    });
  });
}

}  // namespace headrace::cuda

// Softmax along rows of any width and alignment, in float32. A team reads its row three times, the later two from the
// cache, so device memory sees one read and one write: memory-bound. Attention has a softmax of its own.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

constexpr int kElementsInThread = 4;

struct Rows {
  int64_t count, width, x_stride, result_stride;
  int team_size;
};

template <class T>
__global__ void __launch_bounds__(kTeamBlockThreads) softmax(Rows rows, const T* x, T* result) {
  begin_kernel();
  const Team team(rows.team_size);
  // Teams past the last row still take part in the block's barriers.
  const int64_t width = team.number() < rows.count ? rows.width : 0;
  x += team.number() * rows.x_stride;
  result += team.number() * rows.result_stride;

  float largest = -INFINITY;
  for (int64_t i = team.member(); i < width; i += team.size()) largest = fmaxf(largest, to_float(x[i]));
  largest = team.reduce(largest, [](float a, float b) { return fmaxf(a, b); });
  float total = 0;
  for (int64_t i = team.member(); i < width; i += team.size()) total += expf(to_float(x[i]) - largest);
  const float scale = 1 / team.sum(total);
  for (int64_t i = team.member(); i < width; i += team.size()) {
    result[i] = from_float<T>(expf(to_float(x[i]) - largest) * scale);
  }
}

}  // namespace

std::unique_ptr<Kernel> prepare(const Softmax& /*op*/, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const Layout& x = *spec.operands[0];
  const Rows rows{x.shape[0], x.shape[1], x.strides[0], spec.result.strides[0],
                  team_size_for(x.shape[1], kElementsInThread)};
  return dispatch_float(x.dtype, [&]<class T>(T) {
    return make_kernel("softmax", [=](const Launch& launch) {
      launch_teams(softmax<T>, rows.count, rows.team_size, launch.queue, rows,
                   static_cast<const T*>(launch.operands[0]), static_cast<T*>(launch.result));
    });
  });
}

}  // namespace headrace::cuda

// Adds the float32 sums that the jobs of a weight gradient's split tiles left in scratch, in a fixed order. It reads 4
// bytes for each split of each element, from L2, and is bound by that or by its latency.
#include "backends/cuda/gradients/weight_tile.cuh"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 8;

// The grid is a tile's quads, then the tiles.
template <class T>
__global__ void __launch_bounds__(kThreads) weight_finish(const __grid_constant__ WeightProblem problem) {
  const WeightSchedule& schedule = problem.schedule;
  const WeightJob job(schedule, schedule.whole_tiles + blockIdx.y);
  const unsigned element = (blockIdx.x * kThreads + threadIdx.x) * 4;
  const int row = element / schedule.tile.columns(), column = element % schedule.tile.columns();
  const float* from = problem.partials + int64_t{job.slot} * schedule.tile.elements() + element;
  const int64_t split_stride = int64_t{schedule.split_tiles} * schedule.tile.elements();
  begin_kernel();
  if (row >= job.rows(problem) || column >= job.columns(problem)) return;
  Quad sums{};
#pragma unroll 1
  for (int first = 0; first < schedule.splits; first += kLoadsInFlight) {
    Quad addends[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, from += split_stride) {
      if (first + i < schedule.splits) addends[i] = Quad::load(from);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * 4; ++i) sums.words[i % 4] += addends[i / 4].words[i % 4];
  }
  store_quad<T>(problem, job.result_offset(problem) + row * problem.result_stride + column,
                job.columns(problem) - column, sums);
}

}  // namespace

void launch_weight_finish(const WeightProblem& problem, cudaStream_t stream) {
  const WeightTile& tile = problem.schedule.tile;
  const int64_t quads = std::min<int64_t>(tile.outs, problem.outs) * tile.columns() / 4;
  launch_kernel(dispatch_half(problem.dtype, []<class T>(T) { return &weight_finish<T>; }),
                dim3(ceil_div(quads, kThreads), problem.schedule.split_tiles), kThreads, 0, stream, problem);
}

}  // namespace headrace::cuda

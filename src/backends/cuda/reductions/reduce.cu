// Sums, means and extremes along the last axis, with any strides, in float32 or int64. One read of x: memory-bound.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

constexpr int kElementsInThread = 8;
// With this many rows side by side in memory, one thread for each fills the GPU and its reads coalesce.
constexpr int64_t kRowsThatFillTheDevice = 1 << 15;

struct Problem {
  IndexSpace rows;
  AxisValues x_strides, result_strides;
  int64_t width, element_stride;
  int team_size;
  Reduce::Kind kind;
};

template <class Number>
struct Candidate {
  Number value;
  int64_t position;  // Negative if there is no candidate.
};

template <class Number>
__device__ Candidate<Number> better(Candidate<Number> a, Candidate<Number> b, bool wants_least) {
  if (a.position < 0 || b.position < 0) return a.position < 0 ? b : a;
  const bool a_is_nan = a.value != a.value;
  const bool b_is_nan = b.value != b.value;
  if (a.value == b.value || (a_is_nan && b_is_nan)) return a.position < b.position ? a : b;
  return a_is_nan || (wants_least ? a.value < b.value : a.value > b.value) ? a : b;
}

// Kahan's compensation keeps the error of a thread's long sum from growing with its length.
template <class Number, class T>
__device__ Number partial_sum(const T* x, int64_t width, int64_t stride, const Team& team) {
  Number total = 0;
  Number lost = 0;
  for (int64_t i = team.member(); i < width; i += team.size()) {
    const Number term = static_cast<Number>(x[i * stride]) - lost;
    const Number next = total + term;
    if constexpr (std::is_same_v<Number, float>) lost = isfinite(next) ? (next - total) - term : 0;
    total = next;
  }
  return total;
}

template <class T>
__global__ void __launch_bounds__(kTeamBlockThreads)
    reduce(const __grid_constant__ Problem problem, const T* x, void* result) {
  using Number = std::conditional_t<std::is_same_v<T, int64_t>, int64_t, float>;
  begin_kernel();
  const Team team(problem.team_size);
  // Teams past the last row still take part in the block's barriers.
  const int64_t width = team.number() < problem.rows.count() ? problem.width : 0;
  const bool writes = width > 0 && team.member() == 0;
  const AxisValues place = problem.rows.coordinates(team.number());
  const int64_t result_offset = problem.rows.offset(place, problem.result_strides);
  x += problem.rows.offset(place, problem.x_strides);

  if (problem.kind == Reduce::Kind::kSum || problem.kind == Reduce::Kind::kMean) {
    Number total = team.reduce(partial_sum<Number>(x, width, problem.element_stride, team), Plus{});
    if (problem.kind == Reduce::Kind::kMean) total /= static_cast<Number>(problem.width);
    if (writes) static_cast<T*>(result)[result_offset] = static_cast<T>(total);
    return;
  }
  const auto choose = [&](Candidate<Number> a, Candidate<Number> b) {
    return better(a, b, problem.kind == Reduce::Kind::kMin);
  };
  Candidate<Number> best{0, -1};
  for (int64_t i = team.member(); i < width; i += team.size()) {
    best = choose(best, {static_cast<Number>(x[i * problem.element_stride]), i});
  }
  best = team.reduce(best, choose);
  if (!writes) return;
  if (problem.kind == Reduce::Kind::kArgMax) {
    static_cast<int64_t*>(result)[result_offset] = best.position;
  } else {
    static_cast<T*>(result)[result_offset] = static_cast<T>(best.value);
  }
}

}  // namespace

std::unique_ptr<Kernel> prepare(const Reduce& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const Layout& x = *spec.operands[0];
  const bool thread_for_each_row =
      x.strides[1] == 1 && x.strides[2] > 1 && spec.result.elements() >= kRowsThatFillTheDevice;
  const Problem problem{.rows = IndexSpace(spec.result.shape),
                        .x_strides = AxisValues::from({x.strides[0], x.strides[1]}),
                        .result_strides = AxisValues::from(spec.result.strides),
                        .width = x.shape[2],
                        .element_stride = x.strides[2],
                        .team_size = thread_for_each_row ? 1 : team_size_for(x.shape[2], kElementsInThread),
                        .kind = op.kind};
  const auto bind = [&]<class T>(T) {
    return make_kernel("reduce", [=](const Launch& launch) {
      launch_teams(reduce<T>, problem.rows.count(), problem.team_size, launch.queue, problem,
                   static_cast<const T*>(launch.operands[0]), launch.result);
    });
  };
  return x.dtype == DType::kInt64 ? bind(int64_t{}) : dispatch_float(x.dtype, bind);
}

}  // namespace headrace::cuda

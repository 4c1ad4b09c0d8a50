#include "plan/step_times.h"

#include <algorithm>

namespace headrace {
namespace {

// About what an H100 reaches.
constexpr double kMultiplyAddsPerSecond = 250e12;
constexpr double kDeviceBytesPerSecond = 2.5e12;
constexpr double kLinkBytesPerSecond = 50e9;
constexpr double kLaunchSeconds = 3e-6;

// For each element of the result.
int64_t multiply_adds(const Step& step) {
  const auto shape = [&](size_t operand) -> const Shape& { return step.operands[operand]->layout.shape; };
  if (std::holds_alternative<Linear>(step.op)) {
    return element_count(shape(Linear::kWeight)) / step.result.layout.shape.back();
  }
  if (std::holds_alternative<GroupedLinear>(step.op)) return shape(GroupedLinear::kX).back();
  if (std::holds_alternative<MatMul>(step.op)) return shape(MatMul::kA).back();
  if (std::holds_alternative<Attention>(step.op)) return 2 * shape(Attention::kKey)[1];
  if (std::holds_alternative<Conv2d>(step.op)) return element_count(shape(Conv2d::kWeight)) / shape(Conv2d::kWeight)[0];
  return 0;
}

}  // namespace

std::vector<double> estimate_start_times(const Plan& plan) {
  std::vector<double> times{0};
  for (const Step& step : plan.steps) {
    const Layout& result = step.result.layout;
    const double arithmetic = static_cast<double>(result.elements() * multiply_adds(step)) / kMultiplyAddsPerSecond;
    const double traffic = 2 * static_cast<double>(result.type().bytes()) / kDeviceBytesPerSecond;
    times.push_back(times.back() + kLaunchSeconds + std::max(arithmetic, traffic));
  }
  return times;
}

double estimate_seconds(const Plan& plan, std::span<const double> start_times) {
  std::vector<double> arrivals;
  size_t awaited = 0;
  double stalled = 0;
  for (int64_t step = 0; step < std::ssize(plan.steps); ++step) {
    while (arrivals.size() < plan.fetches.size() && plan.fetches[arrivals.size()].start_step == step) {
      const double start = std::max(start_times[step] + stalled, arrivals.empty() ? 0 : arrivals.back());
      const int64_t bytes = plan.buffers[plan.fetches[arrivals.size()].target].bytes;
      arrivals.push_back(start + static_cast<double>(bytes) / kLinkBytesPerSecond);
    }
    for (; awaited < arrivals.size() && plan.fetches[awaited].wait_step == step; ++awaited) {
      stalled = std::max(stalled, arrivals[awaited] - start_times[step]);
    }
  }
  return start_times.back() + stalled;
}

}  // namespace headrace

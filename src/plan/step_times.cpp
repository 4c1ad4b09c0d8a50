#include "plan/step_times.h"

#include <algorithm>
#include <array>

#include "plan/work.h"

namespace headrace {
namespace {

// About what an H100 reaches, in 16 bits.
constexpr double kMultiplyAddsPerSecond = 250e12;
constexpr double kDeviceBytesPerSecond = 2.5e12;
constexpr double kLinkBytesPerSecond = 50e9;
constexpr double kLaunchSeconds = 3e-6;

int64_t bytes_used_on_host(const Plan& plan, const Step& step) {
  const auto bytes = [&](const View& view) {
    return plan.buffers[view.buffer].kind == Buffer::Kind::kHost ? view.layout.type().bytes() : 0;
  };
  int64_t total = bytes(step.result);
  for (const auto& operand : step.operands) total += operand ? bytes(*operand) : 0;
  return total;
}

}  // namespace

std::vector<double> estimate_start_times(const Plan& plan) {
  std::vector<double> times{0};
  for (const Step& step : plan.steps) {
    const Layout& result = step.result.layout;
    const double rate = kMultiplyAddsPerSecond / (result.dtype == DType::kFloat32 ? 2 : 1);
    const double arithmetic = static_cast<double>(work_of(step).multiply_adds) / rate;
    const bool only_reads = std::holds_alternative<GroupMoments>(step.op);
    const int64_t bytes = only_reads ? step.operands[0]->layout.type().bytes() : 2 * result.type().bytes();
    const double traffic = static_cast<double>(bytes) / kDeviceBytesPerSecond;
    times.push_back(times.back() + kLaunchSeconds + std::max(arithmetic, traffic));
  }
  return times;
}

double estimate_link_seconds(int64_t bytes) { return static_cast<double>(bytes) / kLinkBytesPerSecond; }

double estimate_seconds(const Plan& plan, std::span<const double> start_times) {
  struct Lane {
    std::span<const Transfer> transfers;
    std::vector<double> arrivals;
    size_t awaited = 0;
  };
  std::array<Lane, 2> lanes{{{plan.stores}, {plan.fetches}}};
  double stalled = 0;
  for (int64_t step = 0; step < std::ssize(plan.steps); ++step) {
    for (auto& [transfers, arrivals, awaited] : lanes) {
      while (arrivals.size() < transfers.size() && transfers[arrivals.size()].start_step == step) {
        const double start = std::max(start_times[step] + stalled, arrivals.empty() ? 0 : arrivals.back());
        arrivals.push_back(start + estimate_link_seconds(plan.buffers[transfers[arrivals.size()].target].bytes));
      }
      for (; awaited < arrivals.size() && transfers[awaited].wait_step == step; ++awaited) {
        stalled = std::max(stalled, arrivals[awaited] - start_times[step]);
      }
    }
    stalled += estimate_link_seconds(bytes_used_on_host(plan, plan.steps[step]));
  }
  return start_times.back() + stalled;
}

}  // namespace headrace

#include "backends/cpu/cpu_backend.h"

#include <fmt/core.h>
#include <hwy/targets.h>
#include <omp.h>

#include <cstring>

#include "backends/cpu/arena.h"
#include "backends/cpu/kernel_factories.h"
#include "core/error.h"
#include "os/process.h"

namespace headrace {
namespace {

std::string_view instruction_set_name() {
  const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  const int64_t best = targets & -targets;
  return best == HWY_AVX3 ? "AVX-512" : hwy::TargetName(best);
}

class CpuBackend final : public Backend {
 public:
  std::string description() const override {
    return fmt::format("{} ({})", os::processor_name(), instruction_set_name());
  }
  Capabilities capabilities() const override { return {}; }
  std::unique_ptr<Arena> make_arena() override { return cpu::make_arena(); }

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    return std::visit(
        [&](const auto& op) -> std::unique_ptr<Kernel> {
          if constexpr (requires { cpu::prepare(op, spec); }) {
            return cpu::prepare(op, spec);
          } else {
            throw InternalError(fmt::format("The planner handed {} to the CPU, but it has no kernel.", op.kName));
          }
        },
        spec.op);
  }

  void submit(Queue /*queue*/, const std::function<void()>& work) override { work(); }
  std::unique_ptr<Recording> record(const std::function<void(Queue)>& /*work*/) override {
    throw InternalError("The CPU back end was asked to record, which its capabilities rule out.");
  }

  void upload(Queue /*queue*/, std::span<const std::byte> from, void* to) override {
    std::memcpy(to, from.data(), from.size());
  }
  void download(Queue /*queue*/, const void* from, std::span<std::byte> to) override {
    std::memcpy(to.data(), from, to.size());
  }
  void synchronize(Queue /*queue*/) override {}
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend() { return std::make_unique<CpuBackend>(); }

int swap_cpu_thread_count(int count) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(count);
  return before;
}

}  // namespace headrace

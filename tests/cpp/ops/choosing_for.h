// Lets a test reach the CUDA product and attention kernels that another GPU would be given.
#pragma once

#include "backends/cuda/kernel_factories.h"
#include "support/forwarding_backend.h"
#include "support/op_test.h"

namespace headrace::testing {

// The real back end, but for the device that its kernels are chosen for.
class ChoosingFor final : public ForwardingBackend {
 public:
  ChoosingFor(Backend& real, const cuda::DeviceInfo& device) : ForwardingBackend(real), device_(device) {}

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    if (const auto* linear = std::get_if<Linear>(&spec.op)) return cuda::prepare(*linear, spec, device_);
    if (const auto* group = std::get_if<GroupedLinear>(&spec.op)) return cuda::prepare(*group, spec, device_);
    if (const auto* product = std::get_if<MatMul>(&spec.op)) return cuda::prepare(*product, spec, device_);
    if (const auto* attention = std::get_if<Attention>(&spec.op)) return cuda::prepare(*attention, spec, device_);
    return cuda::prepare(std::get<Conv2d>(spec.op), spec, device_);
  }

 private:
  cuda::DeviceInfo device_;
};

// This GPU, but for its count of SMs. With few, a small problem takes the many waves of a large one.
inline cuda::DeviceInfo with_sms(int sm_count) {
  cuda::DeviceInfo device = cuda::query_device(0);
  device.sm_count = sm_count;
  return device;
}

// Checks the kernel that `device` is given, and returns its name.
inline std::string check_chosen_for(const cuda::DeviceInfo& device, Backend& real, const Op& op,
                                    const Operands& operands, const HostTensor& expected, double tolerance) {
  Placement placement{.result = Layout::row_major(expected.type)};
  for (const auto& operand : operands) placement.operands.push_back(operand ? std::optional(operand->layout) : kAbsent);
  ChoosingFor choosing(real, device);
  const RunResult run = run_kernel(choosing, op, operands, placement, /*replay=*/true);
  EXPECT_TRUE(is_close(run.outputs[0], expected, tolerance)) << run.kernels[0];
  return run.kernels[0];
}

}  // namespace headrace::testing

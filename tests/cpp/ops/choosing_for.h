// Lets a test reach the CUDA product kernels that another GPU would be given.
#pragma once

#include "backends/cuda/kernel_factories.h"
#include "support/forwarding_backend.h"

namespace headrace::testing {

// The real back end, but for the device that its kernels are chosen for.
class ChoosingFor final : public ForwardingBackend {
 public:
  ChoosingFor(Backend& real, const cuda::DeviceInfo& device) : ForwardingBackend(real), device_(device) {}

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    if (const auto* linear = std::get_if<Linear>(&spec.op)) return cuda::prepare(*linear, spec, device_);
    if (const auto* group = std::get_if<GroupedLinear>(&spec.op)) return cuda::prepare(*group, spec, device_);
    if (const auto* product = std::get_if<MatMul>(&spec.op)) return cuda::prepare(*product, spec, device_);
    return cuda::prepare(std::get<Conv2d>(spec.op), spec, device_);
  }

 private:
  cuda::DeviceInfo device_;
};

}  // namespace headrace::testing

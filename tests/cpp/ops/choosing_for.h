// Lets a test reach the CUDA product kernels that another GPU would be given.
#pragma once

#include "backends/cuda/kernel_factories.h"

namespace headrace::testing {

// The real back end, but for the device that its kernels are chosen for.
class ChoosingFor final : public Backend {
 public:
  ChoosingFor(Backend& real, const cuda::DeviceInfo& device) : real_(real), device_(device) {}

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    if (const auto* linear = std::get_if<Linear>(&spec.op)) return cuda::prepare(*linear, spec, device_);
    if (const auto* group = std::get_if<GroupedLinear>(&spec.op)) return cuda::prepare(*group, spec, device_);
    if (const auto* product = std::get_if<MatMul>(&spec.op)) return cuda::prepare(*product, spec, device_);
    return cuda::prepare(std::get<Conv2d>(spec.op), spec, device_);
  }

  std::string description() const override { return real_.description(); }
  Capabilities capabilities() const override { return real_.capabilities(); }
  std::unique_ptr<Arena> make_arena() override { return real_.make_arena(); }
  void submit(Queue queue, const std::function<void()>& work) override { real_.submit(queue, work); }
  std::unique_ptr<Recording> record(const std::function<void(Queue)>& work) override { return real_.record(work); }
  void upload(Queue queue, std::span<const std::byte> from, void* to) override { real_.upload(queue, from, to); }
  void download(Queue queue, const void* from, std::span<std::byte> to) override { real_.download(queue, from, to); }
  void synchronize(Queue queue) override { real_.synchronize(queue); }

 private:
  Backend& real_;
  cuda::DeviceInfo device_;
};

}  // namespace headrace::testing

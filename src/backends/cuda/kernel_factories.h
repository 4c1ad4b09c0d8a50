// The rule that chooses each op's kernel. Each is defined beside its kernels.
#pragma once

#include <memory>

#include "backends/cuda/device.h"

namespace headrace::cuda {

std::unique_ptr<Kernel> prepare(const Iota& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Copy& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Elementwise& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Linear& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const GroupedLinear& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const MatMul& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Conv2d& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const ResizeNearest& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Pool2d& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const GroupMoments& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const GroupNorm& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const LayerNorm& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Rotary& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Softmax& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Reduce& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Attention& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Conv1d& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const NormFactors& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Lstm& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const ResizeLinear& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const CumulativeSum& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const Noise& op, const KernelSpec& spec, const DeviceInfo& device);

// The overloads in attention/gradient.h and gradients/gradients.h say which ops of training have a kernel.
template <class T>
bool has_kernel(const T& /*op*/, OperandTypes /*operands*/) {
  return false;
}
bool has_kernel(const Rotary& op, OperandTypes operands);
inline bool has_kernel(const LayerNorm& /*op*/, OperandTypes /*operands*/) { return true; }

// Where a gather reports an index outside its table: host memory that the device can write.
struct IndexFault {
  int64_t index = 0;
  int64_t entries = 0;  // Zero while there is no fault.
};

std::unique_ptr<Kernel> prepare(const Gather& op, const KernelSpec& spec, IndexFault* fault);

}  // namespace headrace::cuda

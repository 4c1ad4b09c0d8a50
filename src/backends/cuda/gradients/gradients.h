// The kernels of training, other than attention.
#pragma once

#include <memory>

#include "backends/cuda/device.h"

namespace headrace::cuda {

std::unique_ptr<Kernel> prepare(const PackWeight& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const GroupedCast& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const WeightGradient& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const ColumnSums& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const GroupNormSums& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const GroupNormGradient& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const LayerNormSums& op, const KernelSpec& spec, const DeviceInfo& device);
std::unique_ptr<Kernel> prepare(const LayerNormGradient& op, const KernelSpec& spec, const DeviceInfo& device);

// For 16-bit operands of a Linear, a 1x1 convolution, or a 3x3 one with a stride of 1 or 2.
bool has_kernel(const WeightGradient& op, OperandTypes operands);

inline bool has_kernel(const PackWeight& /*op*/, OperandTypes /*operands*/) { return true; }
inline bool has_kernel(const GroupedCast& /*op*/, OperandTypes /*operands*/) { return true; }
inline bool has_kernel(const ColumnSums& /*op*/, OperandTypes /*operands*/) { return true; }
inline bool has_kernel(const GroupNormSums& /*op*/, OperandTypes /*operands*/) { return true; }
inline bool has_kernel(const GroupNormGradient& /*op*/, OperandTypes /*operands*/) { return true; }
inline bool has_kernel(const LayerNormSums& /*op*/, OperandTypes /*operands*/) { return true; }
inline bool has_kernel(const LayerNormGradient& /*op*/, OperandTypes /*operands*/) { return true; }

}  // namespace headrace::cuda

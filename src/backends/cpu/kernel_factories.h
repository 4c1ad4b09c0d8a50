// One overload for each op: it chooses a kernel by rule. docs/cpu-kernels.md gives the rules.
#pragma once

#include <memory>

#include "runtime/backend.h"

namespace headrace::cpu {

std::unique_ptr<Kernel> prepare(const Iota& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Copy& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Gather& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Elementwise& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Linear& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const GroupedLinear& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const MatMul& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Conv2d& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const ResizeNearest& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Pool2d& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const GroupMoments& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const GroupNorm& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const LayerNorm& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Softmax& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Reduce& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Attention& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Conv1d& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const NormFactors& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Lstm& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const ResizeLinear& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const CumulativeSum& op, const KernelSpec& spec);
std::unique_ptr<Kernel> prepare(const Noise& op, const KernelSpec& spec);

}  // namespace headrace::cpu

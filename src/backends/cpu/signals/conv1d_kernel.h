// What the CPU's 1D convolutions share: reading x through the prologue, and writing sums through the epilogue.
#pragma once

#include "backends/conv1d_phases.h"
#include "backends/cpu/op_kernel.h"
#include "backends/cpu/simd/conv1d_steps.h"

namespace headrace::cpu {

class Conv1dKernel : public OpKernel<Conv1d> {
 public:
  using OpKernel::OpKernel;

 protected:
  const Conv1dPhases& phases() const { return phases_; }
  // Fills `row_count` padded rows, starting with the first that `first_window` reads. Those outside x are zeros.
  void stage(const Launch& launch, int64_t sample, int64_t first_window, int64_t row_count, Range channels,
             float* to) const;
  Conv1dEpilogue epilogue(const Launch& launch, int64_t sample, int64_t first_window, int64_t phase,
                          Range columns) const;

 private:
  Conv1dPhases phases_{op(), operand(Conv1d::kWeight).shape[2], result().shape[1]};
};

std::unique_ptr<Kernel> make_conv1d_product(const Conv1d& op, const KernelSpec& spec);
std::unique_ptr<Kernel> make_conv1d_depthwise(const Conv1d& op, const KernelSpec& spec);
// Null for a convolution that it does not take.
std::unique_ptr<Kernel> make_conv1d_single(const Conv1d& op, const KernelSpec& spec);

}  // namespace headrace::cpu

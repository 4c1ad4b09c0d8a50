// Which kernel runs a convolution.
#include "backends/cpu/conv/conv_kernel.h"
#include "backends/cpu/kernel_factories.h"

namespace headrace::cpu {

std::unique_ptr<Kernel> prepare(const Conv2d& op, const KernelSpec& spec) {
  const Shape& weight = spec.operands[Conv2d::kWeight].value().shape;
  const Shape& result = spec.result.shape;
  constexpr Size2d kOnes{1, 1};
  if (weight[2] == 3 && weight[3] == 3 && op.stride == kOnes && op.dilation == kOnes && op.groups == 1 &&
      weight[1] >= 16) {
    const auto tiles = [&](int64_t tile) { return result[0] * ceil_div(result[1], tile) * ceil_div(result[2], tile); };
    if (tiles(4) >= 6) return make_winograd_conv(op, spec, 4);
    if (tiles(2) >= 4) return make_winograd_conv(op, spec, 2);
  }
  return make_direct_conv(op, spec);
}

}  // namespace headrace::cpu

// Chooses the kernel of a Conv2d.
#include "backends/cuda/conv/conv_kernels.h"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/products/product_kernel.h"

namespace headrace::cuda {

std::unique_ptr<Kernel> prepare(const Conv2d& op, const KernelSpec& spec, const DeviceInfo& device) {
  const Axes channels_last{0, 2, 3, 1};
  Layout weight = spec.operands[Conv2d::kWeight].value();
  weight.shape = permuted(weight.shape, channels_last);
  weight.strides = permuted(weight.strides, channels_last);
  ProductSpec product{.op_name = Conv2d::kName,
                      .x = spec.operands[Conv2d::kX].value(),
                      .result = spec.result,
                      .parts = {{{Conv2d::kWeight, std::move(weight)}, source_at(spec, Conv2d::kBias)}},
                      .shift = source_at(spec, Conv2d::kShift),
                      .residual = source_at(spec, Conv2d::kResidual),
                      .stride = op.stride,
                      .dilation = op.dilation,
                      .pad_before = op.pad_before,
                      .activation = op.activation,
                      .allow_tf32 = op.allow_tf32,
                      .upsample = op.upsample,
                      .frame_taps = op.frame_taps};
  if (op.groups > 1) return make_grouped_conv(std::move(product), op.groups);
  auto general = std::make_unique<ProductKernel>(product, device);
  if (auto halo = try_halo_conv(product, device, general->estimate_ns())) return halo;
  return general;
}

}  // namespace headrace::cuda

// Conv2d and Conv1d, as products with windows.
#include "backends/vulkan/kernels/kernels.h"
#include "backends/vulkan/kernels/product.h"

namespace headrace::vulkan {
namespace {

// Of an image in which each window makes `spread` pixels, one for each plane, the first `crop` of which are left out.
Rows spread_rows(const std::optional<Layout>& layout, const Size2d& spread, int64_t crop = 0) {
  if (!layout) return {};
  const Strides strides = Operand{{}, *layout}.in_four_axes(1).layout.strides;
  return {-crop * strides[2], {strides[1], strides[2]}, strides[0], strides[1] * spread[0], strides[2] * spread[1]};
}

bool are_aligned(const KernelSpec& spec, std::initializer_list<size_t> operands) {
  bool aligned = has_vectors(spec.result, 4);
  for (const size_t position : operands) aligned &= have_vectors(spec.operands.subspan(position, 1), 4);
  return aligned;
}

void add_convolution(const Product& product, Recipe& recipe) {
  recipe.name += product.windows->groups > 1 ? add_plain_product(product, recipe) : add_tiled_product(product, recipe);
}

}  // namespace

void plan_kernel(const Conv2d& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout& y = spec.result;
  const Operand weight = Operand::of(spec, Conv2d::kWeight);
  const Arithmetic arithmetic =
      op.groups > 1 ? Arithmetic::in_elements(y.dtype) : Arithmetic::choose(y.dtype, op.allow_tf32, recipe.traits);
  const Operand b = pack_weight(weight, arithmetic, recipe, op.upsample);
  const Operand a = pack_rows(Operand::of(spec, Conv2d::kX), arithmetic, recipe);
  const Size2d spread = op.upsample ? Size2d{2, 2} : Size2d{1, 1};
  const Windows windows{.images = y.shape[0],
                        .size = {y.shape[1] / spread[0], y.shape[2] / spread[1]},
                        .taps = op.upsample ? Size2d{2, 2} : op.taps(weight.layout.shape),
                        .stride = op.stride,
                        .dilation = op.dilation,
                        .pad = op.pad_before,
                        .plane_pad = {1, 1},
                        .groups = op.groups,
                        .group_channels = weight.layout.shape[1]};
  const std::optional<Layout>& shift = spec.operands[Conv2d::kShift];
  const Epilogue epilogue{.dtype = y.dtype,
                          .is_aligned = are_aligned(spec, {Conv2d::kBias, Conv2d::kShift, Conv2d::kResidual}),
                          .activation = op.activation,
                          .bias = Address::operand(Conv2d::kBias),
                          .shift = Address::operand(Conv2d::kShift),
                          .residual = Address::operand(Conv2d::kResidual),
                          .result_rows = spread_rows(y, spread),
                          .residual_rows = spread_rows(spec.operands[Conv2d::kResidual], spread),
                          .shift_stride = shift ? shift->strides[0] : 0};
  add_convolution({arithmetic, a, b, windows, epilogue}, recipe);
  if (op.upsample) recipe.name += "_folded";
}

void plan_kernel(const Conv1d& op, const KernelSpec& spec, Recipe& recipe) {
  const Layout& y = spec.result;
  const Operand weight = Operand::of(spec, Conv1d::kWeight).in_four_axes(2);
  const Conv1dPhases phases(op, weight.layout.shape[3], y.shape[1]);
  const Arithmetic arithmetic = op.groups > 1 ? Arithmetic::in_elements(y.dtype) : Arithmetic::in_vectors(y.dtype);
  const Operand b = pack_weight(weight, arithmetic, recipe, false, op.transposed ? &phases : nullptr, op.dilation);

  // In a pass of its own it is computed once for each element, and not again for each tap and tile.
  const std::optional<Layout>& factors = spec.operands[Conv1d::kFactors];
  const Prologue prologue{
      {Address::operand(Conv1d::kFactors), Address::operand(Conv1d::kFrequency), Address::operand(Conv1d::kAmplitude)},
      {factors ? factors->strides[0] : 0, factors ? factors->strides[1] : 0},
      op.negative_slope};
  const bool has_prologue = factors || spec.operands[Conv1d::kFrequency] || op.negative_slope != 1;
  const Operand a =
      pack_rows(Operand::of(spec, Conv1d::kX).in_four_axes(1), arithmetic, recipe, has_prologue ? &prologue : nullptr);

  const Windows windows{.images = y.shape[0],
                        .size = {1, phases.windows},
                        .taps = {1, phases.taps},
                        .stride = {1, phases.stride},
                        .dilation = {1, phases.dilation},
                        .pad = {0, phases.pad},
                        .phases = phases.count,
                        .crop = phases.crop,
                        .result_width = y.shape[1],
                        .groups = op.groups,
                        .group_channels = weight.layout.shape[1]};
  const Size2d spread{1, phases.count};
  const Epilogue epilogue{.dtype = y.dtype,
                          .is_aligned = are_aligned(spec, {Conv1d::kBias, Conv1d::kResidual, Conv1d::kAddend}),
                          .activation = op.activation,
                          .scale = op.scale,
                          .bias = Address::operand(Conv1d::kBias),
                          .residual = Address::operand(Conv1d::kResidual),
                          .addend = Address::operand(Conv1d::kAddend),
                          .result_rows = spread_rows(y, spread, phases.crop),
                          .residual_rows = spread_rows(spec.operands[Conv1d::kResidual], spread, phases.crop),
                          .addend_rows = spread_rows(spec.operands[Conv1d::kAddend], spread, phases.crop)};
  add_convolution({arithmetic, a, b, windows, epilogue}, recipe);
}

}  // namespace headrace::vulkan

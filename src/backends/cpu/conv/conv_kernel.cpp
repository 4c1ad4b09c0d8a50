#include "backends/cpu/conv/conv_kernel.h"

#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/simd/pack.h"

namespace headrace::cpu {

std::optional<Matrix> ConvKernel::row_major_taps(const Launch& launch, Range outputs, Range inputs) const {
  const Strides& strides = operand(Conv2d::kWeight).strides;
  const Shape& shape = weight_shape();
  if (strides[1] != taps() || (shape[2] > 1 && strides[2] != shape[3]) || (shape[3] > 1 && strides[3] != 1))
    return std::nullopt;
  const Source first = source(launch, Conv2d::kWeight) + (outputs.begin * strides[0] + inputs.begin * taps());
  return Matrix{first, inputs.size * taps(), outputs.size, 1, strides[0]};
}

Prefetcher ConvKernel::prefetch_taps(const Launch& launch, Range outputs, Range inputs) const {
  return Prefetcher(row_major_taps(launch, outputs, inputs).value_or(Matrix{.rows = 0}));
}

TapRows ConvKernel::pack_taps(const Launch& launch, Range outputs, Range inputs, float* buffer) const {
  if (const std::optional<Matrix> whole = row_major_taps(launch, outputs, inputs)) {
    pack(*whole, buffer, kPanelColumns);
    return {buffer, taps() * kPanelColumns, kPanelColumns};
  }
  const Strides& strides = operand(Conv2d::kWeight).strides;
  const int64_t width = weight_shape()[3];
  const Matrix first_tap = matrix(launch, Conv2d::kWeight, 1, 0).row_block(inputs).column_block(outputs);
  for (int64_t tap = 0; tap < taps(); ++tap) {
    Matrix block = first_tap;
    block.data = block.data + tap / width * strides[2] + tap % width * strides[3];
    pack(block, buffer + tap * inputs.size * kPanelColumns, kPanelColumns);
  }
  return {buffer, kPanelColumns, inputs.size * kPanelColumns};
}

void ConvKernel::finish_pixels(const Launch& launch, Pixel first, int64_t count, Range outputs,
                               const float* sums) const {
  const int64_t residual_offset = has(Conv2d::kResidual) ? offset_of(operand(Conv2d::kResidual), first) : 0;
  finish({.rows = count,
          .columns = outputs.size,
          .sums = sums,
          .bias = source(launch, Conv2d::kBias) + outputs.begin,
          .shift = source(launch, Conv2d::kShift) + (first.image * stride(Conv2d::kShift, 0) + outputs.begin),
          .activation = op().activation,
          .residual = source(launch, Conv2d::kResidual) + (residual_offset + outputs.begin),
          .residual_stride = stride(Conv2d::kResidual, 2),
          .result = target(launch) + (offset_of(result(), first) + outputs.begin),
          .result_stride = result().strides[2]});
}

void ConvKernel::finish_block(const Launch& launch, Range pixels, Range outputs, const float* sums) const {
  for_each_row(result(), pixels, [&](Pixel first, Range run) {
    finish_pixels(launch, first, run.size, outputs, sums + run.begin * kPanelColumns);
  });
}

}  // namespace headrace::cpu

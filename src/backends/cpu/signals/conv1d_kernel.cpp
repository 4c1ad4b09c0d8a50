#include "backends/cpu/signals/conv1d_kernel.h"

#include "backends/cpu/kernel_factories.h"

namespace headrace::cpu {

void Conv1dKernel::stage(const Launch& launch, int64_t sample, int64_t first_window, int64_t row_count, Range channels,
                         float* to) const {
  const Matrix x = matrix(launch, Conv1d::kX, 1, 2, sample * stride(Conv1d::kX, 0)).column_block(channels);
  const int64_t first = first_window * phases_.stride - phases_.pad;
  const int64_t begin = std::clamp<int64_t>(-first, 0, row_count);
  const int64_t end = std::clamp(x.rows - first, begin, row_count);
  const int64_t pitch = padded(channels.size);
  std::fill(to, to + begin * pitch, 0.F);
  std::fill(to + end * pitch, to + row_count * pitch, 0.F);
  if (begin == end) return;
  const Source factors = source(launch, Conv1d::kFactors) + sample * stride(Conv1d::kFactors, 0) + channels.begin;
  stage_rows({.mean = factors + NormFactors::kMean * stride(Conv1d::kFactors, 1),
              .factor = factors + NormFactors::kFactor * stride(Conv1d::kFactors, 1),
              .offset = factors + NormFactors::kOffset * stride(Conv1d::kFactors, 1),
              .frequency = source(launch, Conv1d::kFrequency) + channels.begin,
              .amplitude = source(launch, Conv1d::kAmplitude) + channels.begin,
              .negative_slope = op().negative_slope},
             x.row_block({first + begin, end - begin}), to + begin * pitch);
}

Conv1dEpilogue Conv1dKernel::epilogue(const Launch& launch, int64_t sample, int64_t first_window, int64_t phase,
                                      Range columns) const {
  const auto corner = [&](size_t index) {
    return (source(launch, index) + sample * stride(index, 0) + columns.begin).as<float>();
  };
  return {.columns = columns.size,
          .first_position = first_window * phases_.count + phase - phases_.crop,
          .position_step = phases_.count,
          .length = result().shape[1],
          .bias = source(launch, Conv1d::kBias) + columns.begin,
          .activation = op().activation,
          .residual = corner(Conv1d::kResidual),
          .addend = corner(Conv1d::kAddend),
          .scale = op().scale,
          .result = target(launch).as<float>() + sample * result().strides[0] + columns.begin,
          .residual_stride = stride(Conv1d::kResidual, 1),
          .addend_stride = stride(Conv1d::kAddend, 1),
          .result_stride = result().strides[1]};
}

std::unique_ptr<Kernel> prepare(const Conv1d& op, const KernelSpec& spec) {
  if (std::unique_ptr<Kernel> kernel = make_conv1d_single(op, spec)) return kernel;
  const Shape& weight = spec.operands[Conv1d::kWeight].value().shape;
  const bool is_depthwise = op.groups > 1 && weight[0] == op.groups && weight[1] == 1;
  return is_depthwise ? make_conv1d_depthwise(op, spec) : make_conv1d_product(op, spec);
}

}  // namespace headrace::cpu

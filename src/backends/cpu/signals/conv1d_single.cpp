// A 1D convolution with one output channel, as ends a vocoder. A panel would be nearly empty, so each result is a dot
// product with its window, whose staged rows are contiguous. Memory-bound.
#include "backends/cpu/signals/conv1d_kernel.h"
#include "backends/cpu/simd/epilogue.h"
#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/simd/pack.h"

namespace headrace::cpu {
namespace {

class SingleKernel final : public Conv1dKernel {
 public:
  using Conv1dKernel::Conv1dKernel;

  std::string_view name() const override { return "conv1d_single"; }
  int64_t scratch_bytes() const override { return workers_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    workers_.run(tasks_, launch.scratch, [&](int64_t task, float* sums) {
      const int64_t sample = task / blocks_.count();
      const Range windows = blocks_[task % blocks_.count()];
      const int64_t rows = round_up(windows.size, kDotRows);
      float* weight = sums + kWindows;
      float* staged = weight + taps_ * pitch_;
      pack(matrix(launch, Conv1d::kWeight, 2, 1), weight, pitch_);
      stage(launch, sample, windows.begin, rows + taps_ - 1, {0, channels_}, staged);
      multiply_rows({{staged}, rows, taps_ * pitch_, pitch_}, weight, sums);
      const float bias = has(Conv1d::kBias) ? *source(launch, Conv1d::kBias).as<float>() : 0;
      for (int64_t i = 0; i < windows.size; ++i) sums[i] += bias;
      finish({.columns = windows.size,
              .sums = sums,
              .activation = op().activation,
              .result = target(launch) + sample * result().strides[0] + windows.begin});
    });
  }

 private:
  static constexpr int64_t kWindows = 256;

  int64_t channels_ = operand(Conv1d::kWeight).shape[1];
  int64_t taps_ = phases().taps;
  int64_t pitch_ = padded(channels_);
  Split blocks_{phases().windows, kWindows};
  int64_t tasks_ = result().shape[0] * blocks_.count();
  Workers workers_{tasks_, kWindows + (kWindows + 2 * taps_) * pitch_};
};

}  // namespace

std::unique_ptr<Kernel> make_conv1d_single(const Conv1d& op, const KernelSpec& spec) {
  const Shape& weight = spec.operands[Conv1d::kWeight].value().shape;
  const bool is_plain = !op.transposed && op.stride == 1 && op.dilation == 1 && op.scale == 1 &&
                        !spec.operands[Conv1d::kResidual] && !spec.operands[Conv1d::kAddend];
  const bool suits = weight[0] == 1 && weight[1] % kPadFloats == 0 && weight[1] <= Prologue::kMostChannels &&
                     spec.result.strides[1] == 1;
  return is_plain && suits ? std::make_unique<SingleKernel>(op, spec) : nullptr;
}

}  // namespace headrace::cpu

// A 1D convolution with one channel in each group, and Conv1d's whole prologue and epilogue. Memory-bound.
#include "backends/cpu/signals/conv1d_kernel.h"
#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/simd/pack.h"

namespace headrace::cpu {
namespace {

class DepthwiseKernel final : public Conv1dKernel {
 public:
  using Conv1dKernel::Conv1dKernel;

  std::string_view name() const override { return "conv1d_depthwise"; }
  int64_t scratch_bytes() const override { return workers_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    workers_.run(tasks_, launch.scratch, [&](int64_t task, float* own) {
      const int64_t block = task / panels_.count();
      run(launch, block / blocks_.count(), blocks_[block % blocks_.count()], panels_[task % panels_.count()], own);
    });
  }

 private:
  static constexpr int64_t kMostWindows = 128;

  void run(const Launch& launch, int64_t sample, Range windows, Range channels, float* sums) const {
    float* taps = sums + blocks_.step * kPanelColumns;
    float* staged = taps + weight_taps_ * kPanelColumns;
    const int64_t pitch = padded(channels.size);
    pack(matrix(launch, Conv1d::kWeight, 2, 0).column_block(channels), taps, kPanelColumns);
    stage(launch, sample, windows.begin, form_.rows_read(windows.size), channels, staged);
    for (int64_t phase = 0; phase < phases().count; ++phase) {
      std::fill_n(sums, windows.size * kPanelColumns, 0.F);
      for (int64_t tap = 0; tap < phases().taps; ++tap) {
        const int64_t weight_tap = phases().weight_tap(phase, tap);
        if (weight_tap < 0) continue;
        add_scaled_columns({{staged + tap * form_.dilation * pitch}, windows.size, channels.size, form_.stride * pitch},
                           taps + weight_tap * kPanelColumns, sums);
      }
      finish_tiles(form_, {sums}, windows.size, epilogue(launch, sample, windows.begin, phase, channels));
    }
  }

  Conv1dForm form_{.segments = phases().taps, .stride = phases().stride, .dilation = phases().dilation};
  int64_t weight_taps_ = operand(Conv1d::kWeight).shape[2];
  Split blocks_ = Split::evenly(phases().windows, ceil_div(kMostWindows, form_.stride));
  Split panels_{result().shape[2], kPanelColumns};
  int64_t tasks_ = result().shape[0] * blocks_.count() * panels_.count();
  Workers workers_{tasks_, (blocks_.step + weight_taps_ + form_.rows_read(blocks_.step)) * kPanelColumns};
};

}  // namespace

std::unique_ptr<Kernel> make_conv1d_depthwise(const Conv1d& op, const KernelSpec& spec) {
  return std::make_unique<DepthwiseKernel>(op, spec);
}

}  // namespace headrace::cpu

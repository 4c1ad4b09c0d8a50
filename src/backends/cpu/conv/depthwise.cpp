// A convolution with one channel in each group, with its whole epilogue. Channels-last images and weights with any
// strides, in any compute dtype; float32 sums. One load from the cache for each multiply-add, which is its bound.
#include "backends/cpu/conv/conv_kernel.h"
#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/tiling.h"

namespace headrace::cpu {
namespace {

class DepthwiseConvKernel final : public ConvKernel {
 public:
  using ConvKernel::ConvKernel;

  std::string_view name() const override { return "conv2d_depthwise"; }
  int64_t scratch_bytes() const override { return workers_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    workers_.run(pixels_.count() * panels_.count(), launch.scratch, [&](int64_t task, float* sums) {
      const Range channels = panels_[task % panels_.count()];
      const TapRows weights = pack_taps(launch, channels, {0, 1}, sums + pixels_.step * kPanelColumns);
      for_each_row(result(), pixels_[task / panels_.count()], [&](Pixel first, Range run) {
        convolve(source(launch, Conv2d::kX) + channels.begin, weights, first, run.size, channels.size, sums);
        finish_pixels(launch, first, run.size, channels, sums);
      });
    });
  }

 private:
  void convolve(Source x, const TapRows& weights, Pixel first, int64_t count, int64_t channels, float* sums) const {
    std::fill_n(sums, count * kPanelColumns, 0.F);
    for (int64_t tap = 0; tap < taps(); ++tap) {
      const auto under = [&](int64_t i) {
        return under_tap(x, {first.image, first.y, first.x + i}, tap / weight_shape()[3], tap % weight_shape()[3]);
      };
      int64_t begin = 0;
      int64_t end = count;
      while (begin < end && !under(begin)) ++begin;
      while (begin < end && !under(end - 1)) --end;
      add_scaled_columns({under(begin), end - begin, channels, op().stride[1] * stride(Conv2d::kX, 2)},
                         weights.data + tap * weights.tap_stride, sums + begin * kPanelColumns);
    }
  }

  Split panels_{weight_shape()[0], kPanelColumns};
  Split pixels_ = split_product_rows(pixel_count(result()), panels_.count());
  Workers workers_{pixels_.count() * panels_.count(), (pixels_.step + taps()) * kPanelColumns};
};

}  // namespace

std::unique_ptr<Kernel> make_depthwise_conv(const Conv2d& op, const KernelSpec& spec) {
  return std::make_unique<DepthwiseConvKernel>(op, spec);
}

}  // namespace headrace::cpu

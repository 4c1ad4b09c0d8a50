// Any convolution, with its whole epilogue, as a product of patches and weights. Channels-last images and weights with
// any strides, in any compute dtype; float32 sums. A task gathers the patches of a block of pixels a few channels at a
// time, so they never leave the L2 cache. Compute-bound, at 2 * taps * channels FLOPs for each result.
#include "backends/cpu/conv/conv_kernel.h"
#include "backends/cpu/simd/multiply.h"
#include "backends/cpu/simd/pack.h"
#include "backends/cpu/tiling.h"

namespace headrace::cpu {
namespace {

class DirectConvKernel final : public ConvKernel {
 public:
  using ConvKernel::ConvKernel;

  std::string_view name() const override { return "conv2d_direct"; }
  int64_t scratch_bytes() const override { return workers_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    workers_.run(pixels_.count() * all_panels_, launch.scratch, [&](int64_t task, float* own) {
      const int64_t panel = task % all_panels_;
      convolve(launch, pixels_[task / all_panels_], panel / panels_.count(), panels_[panel % panels_.count()], own);
    });
  }

 private:
  static constexpr int64_t kMostDepth = 576;

  Split split_channels() const {
    const int64_t limit = std::max<int64_t>(kMostDepth / taps(), 1);
    const int64_t multiple = limit < kPadFloats ? 1 : kPadFloats;
    const Split split = Split::evenly(weight_shape()[1], limit / multiple * multiple, multiple);
    return {split.total, std::min(split.step, split.total)};
  }

  void convolve(const Launch& launch, Range pixels, int64_t group, Range panel, float* own) const {
    float* sums = own;
    float* weights = sums + pixels_.step * kPanelColumns;
    float* spare = weights + depth_ * kPanelColumns;
    const Range outputs{group * panels_.total + panel.begin, panel.size};
    for (int64_t i = 0; i < channels_.count(); ++i) {
      const Range channels = channels_[i];
      pack_weights(launch, outputs, channels, weights, spare);
      const Source x = source(launch, Conv2d::kX) + (group * channels_.total + channels.begin);
      Prefetcher next = prefetch_taps(launch, outputs, channels_.after(i));
      multiply({patches(x, pixels, channels.size, spare), weights, sums, outputs.size, i > 0}, next);
    }
    finish_block(launch, pixels, outputs, sums);
  }

  // In the patches' order: by tap, then by channel.
  void pack_weights(const Launch& launch, Range outputs, Range channels, float* to, float* spare) const {
    const TapRows rows = pack_taps(launch, outputs, channels, taps() == 1 ? to : spare);
    for (int64_t tap = 0; taps() > 1 && tap < taps(); ++tap) {
      pack({{rows.data + tap * rows.tap_stride}, channels.size, padded(outputs.size), rows.channel_stride},
           to + tap * channels.size * kPanelColumns, kPanelColumns);
    }
  }

  Matrix patches(Source x, Range pixels, int64_t channels, float* buffer) const {
    for_each_row(result(), pixels, [&](Pixel pixel, Range run) {
      for (int64_t row = run.begin; row < run.end(); ++row, ++pixel.x)
        gather_patch(x, pixel, channels, buffer + row * padded(depth_));
    });
    return {{buffer}, pixels.size, taps() * channels, padded(depth_)};
  }

  void gather_patch(Source x, Pixel pixel, int64_t channels, float* to) const {
    const int64_t width = weight_shape()[3];
    // With few channels, copying a whole row of taps at once is several times faster.
    const bool taps_adjoin = !op().upsample && op().dilation[1] * stride(Conv2d::kX, 2) == channels;
    for (int64_t tap_y = 0; tap_y < weight_shape()[2]; ++tap_y) {
      for (int64_t tap_x = 0; tap_x < width;) {
        const Source from = under_tap(x, pixel, tap_y, tap_x);
        const int64_t count = from && taps_adjoin && under_tap(x, pixel, tap_y, width - 1) ? width - tap_x : 1;
        if (from) {
          convert(from, {to}, count * channels);
        } else {
          std::fill_n(to, channels, 0.F);
        }
        to += count * channels;
        tap_x += count;
      }
    }
  }

  Split channels_ = split_channels();  // Of one group, as the panels are.
  Split panels_{weight_shape()[0] / op().groups, kPanelColumns};
  int64_t all_panels_ = op().groups * panels_.count();
  Split pixels_ = split_product_rows(pixel_count(result()), all_panels_);
  int64_t depth_ = channels_.step * taps();
  // Sums and weights; then room for the weights as they are read, and after them for the patches.
  Workers workers_{pixels_.count() * all_panels_,
                   (pixels_.step + depth_) * kPanelColumns + std::max(pixels_.step, kPanelColumns) * padded(depth_)};
};

}  // namespace

std::unique_ptr<Kernel> make_direct_conv(const Conv2d& op, const KernelSpec& spec) {
  return std::make_unique<DirectConvKernel>(op, spec);
}

}  // namespace headrace::cpu

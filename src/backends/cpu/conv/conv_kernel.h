// What the convolution kernels share: finding pixels, reading weights and finishing results.
#pragma once

#include <memory>

#include "backends/cpu/op_kernel.h"
#include "backends/cpu/pixels.h"
#include "backends/cpu/prefetcher.h"
#include "backends/cpu/simd/winograd_transforms.h"

namespace headrace::cpu {

class ConvKernel : public OpKernel<Conv2d> {
 public:
  using OpKernel::OpKernel;

 protected:
  const Shape& weight_shape() const { return operand(Conv2d::kWeight).shape; }
  int64_t taps() const { return weight_shape()[2] * weight_shape()[3]; }

  // The pixel of x under the given tap of a result pixel; null in the padding. Rows of taps are counted as in
  // the weight, through all frames.
  Source under_tap(Source x, Pixel pixel, int64_t tap_y, int64_t tap_x) const {
    const Layout& layout = operand(Conv2d::kX);
    if (op().frame_taps > 1) {
      const int64_t height = op().taps(weight_shape())[0];
      pixel.image += tap_y / height;
      tap_y %= height;
    }
    const int doubling = op().upsample ? 1 : 0;
    const int64_t row = (pixel.y * op().stride[0] - op().pad_before[0] + tap_y * op().dilation[0]) >> doubling;
    const int64_t column = (pixel.x * op().stride[1] - op().pad_before[1] + tap_x * op().dilation[1]) >> doubling;
    const bool inside = row >= 0 && row < layout.shape[1] && column >= 0 && column < layout.shape[2];
    return inside ? x + offset_of(layout, {pixel.image, row, column}) : Source{};
  }

  // Transposes the weights of a panel of output channels into `buffer`, which holds inputs.size * taps() of its rows.
  TapRows pack_taps(const Launch& launch, Range outputs, Range inputs, float* buffer) const;

  // Fetches what pack_taps will read, if the weight is row-major.
  Prefetcher prefetch_taps(const Launch& launch, Range outputs, Range inputs) const;

  // Applies the epilogue to `count` pixels of one row, whose sums are kPanelColumns apart.
  void finish_pixels(const Launch& launch, Pixel first, int64_t count, Range outputs, const float* sums) const;
  // The same for pixels that may span rows and images.
  void finish_block(const Launch& launch, Range pixels, Range outputs, const float* sums) const;

 private:
  // [inputs * taps, outputs], where each output's channels and taps are contiguous.
  std::optional<Matrix> row_major_taps(const Launch& launch, Range outputs, Range inputs) const;
};

std::unique_ptr<Kernel> make_direct_conv(const Conv2d& op, const KernelSpec& spec);
std::unique_ptr<Kernel> make_depthwise_conv(const Conv2d& op, const KernelSpec& spec);
// For one tap and one group, where the pixels of x are those of the result, `pixel_stride` apart.
std::unique_ptr<Kernel> make_pointwise_conv(const Conv2d& op, const KernelSpec& spec, int64_t pixel_stride);
// For 3x3 taps with stride and dilation of 1, in one group.
std::unique_ptr<Kernel> make_winograd_conv(const Conv2d& op, const KernelSpec& spec, int64_t tile);

}  // namespace headrace::cpu

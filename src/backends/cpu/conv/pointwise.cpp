// A 1x1 convolution of evenly spaced pixels, with its whole epilogue: the product of a Linear, on x as it lies.
#include "backends/cpu/conv/conv_kernel.h"
#include "backends/cpu/tiling.h"

namespace headrace::cpu {
namespace {

class PointwiseConvKernel final : public ConvKernel {
 public:
  PointwiseConvKernel(const Conv2d& op, const KernelSpec& spec, int64_t pixel_stride)
      : ConvKernel(op, spec), x_{{nullptr, result().dtype}, pixel_count(result()), weight_shape()[1], pixel_stride} {}

  std::string_view name() const override {
    return tiling_.uses_onednn() ? "conv2d_pointwise_onednn" : "conv2d_pointwise";
  }
  int64_t scratch_bytes() const override { return tiling_.scratch_bytes(); }

  void launch(const Launch& launch) const override {
    Matrix x = x_;
    x.data = source(launch, Conv2d::kX);
    const Matrix weight = matrix(launch, Conv2d::kWeight, 1, 0);
    tiling_.run(launch.scratch, [&](Range pixels, int64_t panel, float* own) {
      const Range outputs = panels_[panel];
      finish_block(launch, pixels, outputs, tiling_.product(x.row_block(pixels), weight.column_block(outputs), own));
    });
  }

 private:
  Matrix x_;
  Split panels_{weight_shape()[0], kPanelColumns};
  Tiling tiling_{x_, matrix_shape(Conv2d::kWeight, 1, 0), panels_.count()};
};

}  // namespace

std::unique_ptr<Kernel> make_pointwise_conv(const Conv2d& op, const KernelSpec& spec, int64_t pixel_stride) {
  return std::make_unique<PointwiseConvKernel>(op, spec, pixel_stride);
}

}  // namespace headrace::cpu

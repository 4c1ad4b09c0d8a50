// Convolutions with several groups, one result for each thread, with any strides and float32 sums. Fuses bias, shift,
// activation and residual. Neighbouring threads take neighbouring channels, so a depthwise convolution is coalesced
// and bound by its loads from L1. Wide groups are right but slow: nothing here uses the tensor cores.
#include "backends/cuda/conv/conv_kernels.h"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/finish.cuh"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 256;

struct Groups {
  int64_t channels, columns;    // Of each.
  PixelStrides weight_strides;  // Of columns and taps.
  int64_t weight_channel_stride;
};

template <class T>
__global__ void __launch_bounds__(kThreads) grouped_conv(const __grid_constant__ Product product, const Groups groups) {
  begin_kernel();
  const Part& part = product.parts[0];
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const uint64_t row = index / part.columns;
  if (row >= product.rows) return;
  const Pixel pixel = product.pixel(row);
  finish_columns<T, 1>(product, part, pixel, index % part.columns, [&](int64_t column, float(&sum)[1]) {
    const T* group = static_cast<const T*>(product.x) + column / groups.columns * groups.channels;
    for (int64_t tap_y = 0; tap_y < product.frame_taps * product.height.taps; ++tap_y) {
      for (int64_t tap_x = 0; tap_x < product.width.taps; ++tap_x) {
        const Pixel tap{pixel.image + tap_y / product.height.taps,
                        product.height.start(pixel.y) + tap_y % product.height.taps * product.height.dilation,
                        product.width.start(pixel.x) + tap_x * product.width.dilation};
        if (!product.height.holds(tap.y) || !product.width.holds(tap.x)) continue;
        const T* x = group + product.x_strides.offset(tap);
        const T* weight = static_cast<const T*>(part.weight) + groups.weight_strides.offset({column, tap_y, tap_x});
        for (int64_t channel = 0; channel < groups.channels; ++channel) {
          sum[0] += to_float(x[channel]) * to_float(weight[channel * groups.weight_channel_stride]);
        }
      }
    }
  });
}

class GroupedConv final : public Kernel {
 public:
  GroupedConv(ProductSpec spec, int64_t groups) : spec_(std::move(spec)), product_(describe(spec_)) {
    const Layout& weight = spec_.parts[0].weight.layout;
    groups_ = {weight.shape[3], weight.shape[0] / groups, pixel_strides(weight), weight.strides[3]};
  }

  std::string_view name() const override { return "conv2d_grouped"; }

  void launch(const Launch& launch) const override {
    const auto kernel = dispatch_float(product_.dtype, [](auto element) { return &grouped_conv<decltype(element)>; });
    launch_kernel(kernel, ceil_div(spec_.result.elements(), kThreads), kThreads, 0, stream_of(launch.queue),
                  bind(product_, spec_, launch), groups_);
  }

 private:
  ProductSpec spec_;
  Product product_;
  Groups groups_{};
};

}  // namespace

std::unique_ptr<Kernel> make_grouped_conv(ProductSpec spec, int64_t groups) {
  return std::make_unique<GroupedConv>(std::move(spec), groups);
}

}  // namespace headrace::cuda

// Which kernel runs a convolution.
#include "backends/cpu/conv/conv_kernel.h"
#include "backends/cpu/kernel_factories.h"

namespace headrace::cpu {
namespace {

constexpr Size2d kOnes{1, 1};
// With fewer input channels, the transforms cost more than they save.
constexpr int64_t kLeastWinogradChannels = 16;

// The tile that takes the fewest cycles for each vector of weights, or 0 for the direct method. Each plane costs a
// multiply-add for every tile, and about as much as four more to transform the weights into it.
int64_t best_winograd_tile(const Conv2d& op, const Shape& result) {
  constexpr int64_t kTransformCycles = 4;
  int64_t best_tile = 0;
  int64_t best_cycles = 9 * (result[0] * result[1] * result[2] + kTransformCycles);
  for (const int64_t tile : {2, 4}) {
    const int64_t tiles = result[0] * ceil_div(result[1], tile) * ceil_div(result[2], tile);
    const int64_t cycles = WinogradForm{tile, op.upsample}.planes() * (tiles + kTransformCycles);
    if (cycles < best_cycles) std::tie(best_tile, best_cycles) = std::pair(tile, cycles);
  }
  return best_tile;
}

}  // namespace

std::unique_ptr<Kernel> prepare(const Conv2d& op, const KernelSpec& spec) {
  const Layout& x = spec.operands[Conv2d::kX].value();
  const Shape& weight = spec.operands[Conv2d::kWeight].value().shape;
  const Size2d taps = op.taps(weight);
  if (op.groups > 1 && op.groups == weight[0] && weight[1] == 1) return make_depthwise_conv(op, spec);
  if (op.groups > 1 || op.stride != kOnes) return make_direct_conv(op, spec);
  if (taps == kOnes && op.frame_taps == 1 && pixel_count(x) == pixel_count(spec.result)) {
    const std::optional<Strides> as_rows = reshape_strides(x.shape, x.strides, {pixel_count(x), x.shape[3]});
    if (as_rows) return make_pointwise_conv(op, spec, as_rows->front());
  }
  if (taps == Size2d{3, 3} && op.dilation == kOnes && weight[1] >= kLeastWinogradChannels) {
    const int64_t tile = best_winograd_tile(op, spec.result.shape);
    if (tile != 0) return make_winograd_conv(op, spec, tile);
  }
  return make_direct_conv(op, spec);
}

}  // namespace headrace::cpu

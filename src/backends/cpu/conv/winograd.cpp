// 3x3 convolutions by Winograd's method, with their whole epilogue and optional upsampling. Channels-last images and
// weights with any strides, in any compute dtype; transforms and sums are float32. Compute-bound, at 36 multiply-adds
// for a 4x4 tile, or 25 with upsampling, where the direct method takes 144.
//
// The image is worked through in rounds of a few blocks of tiles. All threads first transform the round's patches into
// shared scratch. A task then takes one block and one panel of output channels, and transforms the weights it needs a
// few input channels at a time, so that they never leave its cache.
#include <numeric>

#include "backends/cpu/conv/conv_kernel.h"
#include "backends/cpu/simd/multiply.h"

namespace headrace::cpu {
namespace {

class WinogradConvKernel final : public ConvKernel {
 public:
  WinogradConvKernel(const Conv2d& op, const KernelSpec& spec, int64_t tile)
      : ConvKernel(op, spec), form_{tile, op.upsample} {}

  std::string_view name() const override {
    if (form_.upsample) return form_.tile == 2 ? "conv2d_upsample_winograd_2x2" : "conv2d_upsample_winograd_4x4";
    return form_.tile == 2 ? "conv2d_winograd_2x2" : "conv2d_winograd_4x4";
  }
  int64_t scratch_bytes() const override {
    return workers_.scratch_bytes() + rounds_.step * block_floats_ * size_bytes(DType::kFloat32);
  }

  void launch(const Launch& launch) const override {
    auto* shared = reinterpret_cast<float*>(static_cast<std::byte*>(launch.scratch) + workers_.scratch_bytes());
    for (int64_t round = 0; round < rounds_.count(); ++round) {
      const Range blocks = rounds_[round];
      const int64_t first_tile = blocks_[blocks.begin].begin;
      const int64_t tiles = blocks_[blocks.end() - 1].end() - first_tile;
      parallel_for(split_rows(tiles, channels_.total * form_.planes()), [&](Range range) {
        for (int64_t i = range.begin; i < range.end(); ++i) {
          spread_patch(launch, first_tile + i, shared + i / blocks_.step * block_floats_, i % blocks_.step);
        }
      });
      workers_.run(blocks.size * panels_.count(), launch.scratch, [&](int64_t task, float* own) {
        const int64_t block = task / panels_.count();
        convolve(launch, blocks_[blocks.begin + block], shared + block * block_floats_, panels_[task % panels_.count()],
                 own);
      });
    }
  }

 private:
  // Transforming the weights costs about as much as four tiles do. Past this size, a block's sums outgrow the cache.
  static constexpr int64_t kBlockTiles = 16 * kProductRows;
  static constexpr int64_t kFrameTaps = 9;
  static constexpr int64_t kChunkChannels = 32;
  static constexpr int64_t kRoundFloats = int64_t{8} << 20;  // Exceeded only to give every thread a task.

  Pixel corner_of(int64_t tile) const {
    const Pixel place = pixel_at(tile_rows_, tile_columns_, tile);
    return {place.image, place.y * form_.tile, place.x * form_.tile};
  }

  // Smaller blocks, down to a limit, where there would otherwise be fewer tasks than threads.
  Split split_tiles() const {
    const int64_t tiles = result().shape[0] * tile_rows_ * tile_columns_;
    const int64_t wanted = ceil_div(tiles, ceil_div(thread_count(), panels_.count()));
    return Split::evenly(tiles, std::clamp(wanted, 3 * kProductRows, kBlockTiles));
  }

  // Enough blocks to give each thread as many tasks, if they fit.
  int64_t blocks_in_round() const {
    const int64_t balanced = thread_count() / std::gcd<int64_t>(thread_count(), panels_.count());
    const int64_t fewest = ceil_div(thread_count(), panels_.count());
    return std::min(blocks_.count(), std::clamp(kRoundFloats / block_floats_, fewest, balanced));
  }

  // A block's patches lie as [chunk of channels, frame, plane, tile, channel], the order in which the products read
  // them.
  Planes patch_planes(float* block, int64_t chunk, int64_t frame) const {
    return {block + (chunk * op().frame_taps + frame) * form_.planes() * patch_plane_floats_, patch_plane_floats_};
  }

  void spread_patch(const Launch& launch, int64_t tile, float* block, int64_t row) const {
    const Source x = source(launch, Conv2d::kX);
    const Pixel corner = corner_of(tile);
    for (int64_t frame = 0; frame < op().frame_taps; ++frame) {
      Patch patch;
      for (int64_t y = 0; y < form_.patch(); ++y) {
        for (int64_t column = 0; column < form_.patch(); ++column) {
          patch[y * form_.patch() + column] =
              under_tap(x, {corner.image + frame, corner.y + y, corner.x + column}, 0, 0);
        }
      }
      for (int64_t chunk = 0; chunk < channels_.count(); ++chunk) {
        transform_patch(form_, patch, channels_[chunk], patch_planes(block + row * channels_.step, chunk, frame));
      }
    }
  }

  void convolve(const Launch& launch, Range tiles, float* block, Range outputs, float* own) const {
    const Planes sums{own, sum_plane_floats_};
    const Planes weights{sums.data + form_.planes() * sums.stride, weight_plane_floats_};
    float* spare = weights.data + form_.planes() * weights.stride;
    for (int64_t chunk = 0; chunk < channels_.count(); ++chunk) {
      const Range channels = channels_[chunk];
      TapRows rows = pack_taps(launch, outputs, channels, spare);
      Prefetcher next = prefetch_taps(launch, outputs, channels_.after(chunk));
      for (int64_t frame = 0; frame < op().frame_taps; ++frame, rows.data += kFrameTaps * rows.tap_stride) {
        transform_taps(form_, rows, channels.size, outputs.size, weights);
        const Planes patches = patch_planes(block, chunk, frame);
        for (int64_t plane = 0; plane < form_.planes(); ++plane) {
          multiply({{{patches.data + plane * patches.stride}, tiles.size, channels.size, channels_.step},
                    weights.data + plane * weights.stride,
                    sums.data + plane * sums.stride,
                    outputs.size,
                    chunk + frame > 0},
                   next);
        }
      }
    }
    for (int64_t i = 0; i < tiles.size; ++i) {
      transform_sums(form_, {sums.data + i * kPanelColumns, sums.stride}, outputs.size, spare);
      const Pixel corner = corner_of(tiles.begin + i);
      const int64_t width = std::min(form_.tile, result().shape[2] - corner.x);
      for (int64_t y = 0; y < std::min(form_.tile, result().shape[1] - corner.y); ++y) {
        finish_pixels(launch, {corner.image, corner.y + y, corner.x}, width, outputs,
                      spare + y * form_.tile * kPanelColumns);
      }
    }
  }

  WinogradForm form_;
  int64_t tile_rows_ = ceil_div(result().shape[1], form_.tile);
  int64_t tile_columns_ = ceil_div(result().shape[2], form_.tile);
  Split channels_{weight_shape()[1], kChunkChannels};
  Split panels_{weight_shape()[0], kPanelColumns};
  Split blocks_ = split_tiles();
  // Planes are an odd number of cache lines apart, or a transform's accesses would all meet in one set of the cache.
  int64_t patch_plane_floats_ = (blocks_.step * channels_.step) | kPadFloats;
  int64_t weight_plane_floats_ = channels_.step * kPanelColumns + kPadFloats;
  int64_t sum_plane_floats_ = blocks_.step * kPanelColumns + kPadFloats;
  int64_t block_floats_ = channels_.count() * op().frame_taps * form_.planes() * patch_plane_floats_;
  Split rounds_{blocks_.count(), blocks_in_round()};
  Workers workers_{rounds_.step * panels_.count(), form_.planes() * (sum_plane_floats_ + weight_plane_floats_) +
                                                       taps() * channels_.step* kPanelColumns};
};

}  // namespace

std::unique_ptr<Kernel> make_winograd_conv(const Conv2d& op, const KernelSpec& spec, int64_t tile) {
  return std::make_unique<WinogradConvKernel>(op, spec, tile);
}

}  // namespace headrace::cpu

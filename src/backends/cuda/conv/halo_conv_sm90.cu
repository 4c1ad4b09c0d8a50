// 3x3 convolutions of few pixels and many weights on Hopper, where packing the weight would take longer than using it.
//
// The product is transposed. The weight is wgmma's register operand, so it can be read as PyTorch keeps it, with the
// taps innermost, and sorted by tap on its way from shared memory. The pixels are the other operand: a patch 8 wide is
// loaded once with its halo, and each tap is the same patch from another start. Operands are 16-bit and sums float32;
// blocks split the channels and leave partial sums, and launch_finish applies the epilogue. Each weight is read from
// DRAM once and does 2 FLOPs for each pixel, so under about 260 pixels the kernel is bound by DRAM.
#include <algorithm>
#include <cmath>

#include "backends/cuda/conv/conv_kernels.h"
#include "backends/cuda/elements.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/hopper_products.cuh"
#include "backends/cuda/products/pack.h"
#include "backends/cuda/products/schedule.h"
#include "backends/cuda/tensor_map.h"

namespace headrace::cuda {
namespace {

constexpr int kTaps = 9;
constexpr int kTileColumns = 128;
constexpr int kStepChannels = 16;
constexpr int kPlaneChannels = 8;  // One vector: without a swizzle, wgmma wants 8 pixels of it side by side.
constexpr int kPatchWidth = 8;
constexpr int kFewLines = 16, kManyLines = 32;  // In a patch.
constexpr int kHaloWidth = kPatchWidth + 2;
constexpr int kLineBytes = kHaloWidth * kVectorBytes;
// One vector more than a step needs, which spreads the rows that a warp reads over all banks.
constexpr int kWeightRowElements = kStepChannels * kTaps + 8;
constexpr int kWeightRowBytes = 2 * kWeightRowElements;
constexpr int kWeightBytes = kTileColumns * kWeightRowBytes;

// A patch has lines from one image, or from two in turn: either way successive lines lie equally far apart.
struct Patches {
  int images, height;  // Of one patch.
  int across, down;    // In one image.
};

struct Operands {
  CUtensorMap x, weight;
  Patches patches;
};

template <int kLines>
struct PatchMemory {
  static constexpr int kPlaneBytes = round_up((kLines + 4) * kLineBytes, 128);
  using Ring = StageRing<kWeightBytes + 2 * kPlaneBytes>;
};

struct Work {
  int column, x, y, image;
  int first_step, end_step;
};

// The grid is patches, column tiles and splits.
__device__ __forceinline__ Work locate_work(const Product& product, const Patches& patches) {
  const int patch = blockIdx.x, split = blockIdx.z;
  return {static_cast<int>(blockIdx.y) * kTileColumns,
          patch % patches.across * kPatchWidth,
          patch / patches.across % patches.down * patches.height,
          patch / patches.across / patches.down * patches.images,
          product.tiling.first_step(split),
          product.tiling.first_step(split + 1)};
}

template <int kLines, class Ring>
__device__ __forceinline__ void load_steps(const Operands& operands, const Work& work, Ring& ring) {
  const int halo_lines = kLines + 2 * operands.patches.images;
  for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
    ring.wait_until_free();
    ring.filled().arrive_expecting(kWeightBytes + 2 * halo_lines * kLineBytes);
    load_box(ring.address(), operands.weight, ring.filled(), {step * kStepChannels * kTaps, work.column});
    for (int plane = 0; plane < 2; ++plane) {
      load_box(ring.address() + kWeightBytes + plane * PatchMemory<kLines>::kPlaneBytes, operands.x, ring.filled(),
               {step * kStepChannels + plane * kPlaneChannels, work.x - 1, work.image, work.y - 1});
    }
  }
}

// Each register of a fragment is two neighbouring channels, whose 18 weights are 9 successive words at `address`.
__device__ __forceinline__ void load_tap_fragments(uint32_t (&fragments)[kTaps][4], uint32_t address) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t first = address + i % 2 * 8 * kWeightRowBytes + i / 2 * kPlaneChannels * kTaps * 2;
    uint32_t words[kTaps];
#pragma unroll
    for (int j = 0; j < kTaps; ++j)
      asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words[j]) : "r"(first + 4 * j) : "memory");
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      fragments[tap][i] = __byte_perm(words[tap / 2], words[(tap + kTaps) / 2], tap % 2 == 0 ? 0x7610 : 0x5432);
    }
  }
}

template <int kLines>
__device__ __forceinline__ void store_partials(const Product& product, const Patches& patches, const Work& work,
                                               int column, const float (&sums)[4 * kLines]) {
  const int height = product.height.output, width = product.width.output, images = product.images;
  const int columns = product.parts[0].columns;
  const int x = work.x + threadIdx.x % 4 * 2;
  float* split = product.partials + blockIdx.z * product.rows * product.partial_columns + column;
  const int image_bits = patches.images - 1;
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    const int image = work.image + (line & image_bits), y = work.y + (line >> image_bits);
    if (image >= images || y >= height) continue;
    float* pixel = split + ((image * height + y) * width + x) * product.partial_columns;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (x + i % 2 < width && column + i / 2 * 8 < columns)
        pixel[i % 2 * product.partial_columns + i / 2 * 8] = sums[4 * line + i];
    }
  }
}

template <class T, int kLines>
__global__ void __launch_bounds__(kSpecialisedThreads, 1)
    halo_conv(const __grid_constant__ Product product, const __grid_constant__ Operands operands) {
  extern __shared__ char shared[];
  typename PatchMemory<kLines>::Ring ring(shared);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(operands.weight);
    prefetch_tensor_map(operands.x);
    ring.init(kConsumerGroups * kWarpgroupWarps);
  }
  const Work work = locate_work(product, operands.patches);
  __syncthreads();
  begin_kernel();
  if (warpgroup_index() == 0) {
    shrink_registers_to<kProducerRegisters>();
    if (threadIdx.x < kWarpSize && elect_one_lane()) load_steps<kLines>(operands, work, ring);
  } else {
    grow_registers_to<kConsumerRegisters>();
    const int lane = threadIdx.x % kWarpSize;
    const int tile_column = (threadIdx.x - kWarpgroupThreads) / kWarpSize * 16 + lane / 4;
    const uint32_t tap_line_bytes = operands.patches.images * kLineBytes;
    float sums[4 * kLines] = {};
#pragma unroll 1
    for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
      ring.wait_until_filled();
      uint32_t fragments[kTaps][4];
      load_tap_fragments(fragments, ring.address() + tile_column * kWeightRowBytes + lane % 4 * kTaps * 4);
      // With no swizzle, the descriptor's two distances are those between planes and between lines.
      const MatrixDescriptor patch{
          ((ring.address() + kWeightBytes) & 0x3ffffU) >> 4 | (PatchMemory<kLines>::kPlaneBytes >> 4) << 16,
          kLineBytes >> 4};
#pragma unroll
      for (auto& fragment : fragments) pin_registers(fragment);
      pin_registers(sums);
      begin_wgmma();
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        wgmma<T>(sums, fragments[tap], patch + (tap / 3 * tap_line_bytes + tap % 3 * kVectorBytes));
      }
      commit_wgmma();
      wait_for_wgmma<0>();
      pin_registers(sums);
      if (lane == 0) ring.freed().arrive();
    }
    store_partials<kLines>(product, operands.patches, work, work.column + tile_column, sums);
  }
}

struct HaloSchedule {
  Patches patches;
  Tiling tiling;
  double estimate_ns = INFINITY;
};

class HaloConv final : public Kernel {
 public:
  HaloConv(const ProductSpec& spec, const Product& product, const HaloSchedule& schedule)
      : spec_(spec), product_(product), patches_(schedule.patches) {
    product_.tiling = schedule.tiling;
    scratch_bytes_ = use_partials(product_);
  }

  std::string_view name() const override { return lines() == kFewLines ? "conv2d_halo_8x16" : "conv2d_halo_8x32"; }
  int64_t scratch_bytes() const override { return scratch_bytes_; }

  void launch(const Launch& launch) const override {
    const Product product = bind(product_, spec_, launch);
    const auto launch_patches = dispatch_half(product.dtype, [&](auto element) {
      using T = decltype(element);
      return lines() == kFewLines ? &launch_lines<T, kFewLines> : &launch_lines<T, kManyLines>;
    });
    launch_patches(product, map_operands(product), stream_of(launch.queue));
    launch_finish(product, stream_of(launch.queue));
  }

 private:
  int lines() const { return patches_.images * patches_.height; }

  template <class T, int kLines>
  static void launch_lines(const Product& product, const Operands& operands, cudaStream_t stream) {
    const Tiling& tiling = product.tiling;
    launch_kernel(halo_conv<T, kLines>, dim3(tiling.row_tiles, tiling.column_tiles, tiling.splits), kSpecialisedThreads,
                  PatchMemory<kLines>::Ring::kSharedBytes, stream, product, operands);
  }

  Operands map_operands(const Product& product) const {
    const PixelStrides& strides = product.x_strides;
    const Part& part = product.parts[0];
    return {make_tensor_map(product.dtype, product.x,
                            {{product.channels, 1, kPlaneChannels},
                             {product.width.input, strides.x, kHaloWidth},
                             {product.images, strides.image, patches_.images},
                             {product.height.input, strides.y, patches_.height + 2}},
                            0),
            make_tensor_map(product.dtype, part.weight,
                            {{product.depth(), 1, kWeightRowElements},
                             {part.columns, spec_.parts[0].weight.layout.strides[0], kTileColumns}},
                            0),
            patches_};
  }

  ProductSpec spec_;
  Product product_;
  Patches patches_;
  int64_t scratch_bytes_;
};

bool suits_halo(const ProductSpec& spec) {
  // Far beyond where the kernel pays; they keep its indices and its grid small.
  constexpr int64_t kMaxPixels = 1 << 16, kMaxChannels = 1 << 20;
  const Layout& weight = spec.parts[0].weight.layout;
  constexpr Size2d kOnes{1, 1};
  return size_bytes(spec.x.dtype) == 2 && !spec.upsample && spec.frame_taps == 1 && is_row_major_3x3(weight) &&
         spec.x.has_vector_rows() && spec.stride == kOnes && spec.dilation == kOnes && spec.pad_before == kOnes &&
         weight.shape[0] >= kTileColumns && spec.result.elements() / weight.shape[0] <= kMaxPixels &&
         std::max(weight.shape[0], weight.shape[3]) <= kMaxChannels;
}

HaloSchedule schedule_patches(const Product& product, int lines, int images, int sm_count) {
  const int height = lines / images;
  const Patches patches{images, height, static_cast<int>(ceil_div(product.width.output, kPatchWidth)),
                        static_cast<int>(ceil_div(product.height.output, height))};
  Tiling tiling{static_cast<int>(patches.across * patches.down * ceil_div(product.images, images)),
                static_cast<int>(ceil_div(product.parts[0].columns, kTileColumns)),
                static_cast<int>(ceil_div(product.channels, kStepChannels))};
  // In the units of products/schedule.h.
  constexpr double kStepNs = 700, kLineNs = 24.6, kWeightNs = 0.0008;
  const double dram_ns = static_cast<double>(product.depth() * product.parts[0].columns) * kWeightNs;
  HaloSchedule best;
  for (const int most = most_splits(tiling, 1, sm_count); tiling.splits <= most; ++tiling.splits) {
    const int64_t steps = ceil_div(tiling.tiles() * tiling.splits, sm_count) * ceil_div(tiling.steps, tiling.splits);
    const double estimate_ns =
        std::max(steps * (kStepNs + lines * kLineNs), dram_ns) + finish_ns(product, tiling.splits);
    if (estimate_ns < best.estimate_ns) best = {patches, tiling, estimate_ns};
  }
  return best;
}

}  // namespace

std::unique_ptr<Kernel> try_halo_conv(const ProductSpec& spec, const DeviceInfo& device, double rival_ns) {
  if (!device.hopper || !suits_halo(spec)) return nullptr;
  const Product product = describe(spec);
  HaloSchedule best;
  for (const int lines : {kFewLines, kManyLines}) {
    for (const int images : {1, 2}) {
      const HaloSchedule schedule = schedule_patches(product, lines, images, device.sm_count);
      if (schedule.estimate_ns < best.estimate_ns) best = schedule;
    }
  }
  if (best.estimate_ns >= rival_ns) return nullptr;
  return std::make_unique<HaloConv>(spec, product, best);
}

}  // namespace headrace::cuda

// A 3x3 convolution on any GPU from sm_80 on: a block takes a patch of 16x16 pixels by 64 columns.
//
// Fuses bias, shift and residual; 16-bit operands and float32 sums. multiply_sm80 is bound by shared memory as much as
// by the tensor cores. Here the pixels around a patch are loaded once for all nine taps, and each line of them is read
// once for three, which leaves the tensor cores as the bound. A block takes 77 KiB, so that two fit on an A100's SM.
#include <algorithm>
#include <limits>

#include "backends/cuda/ampere.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/patches.h"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = 3;  // On each axis.
constexpr int kSide = 16, kHaloSide = kSide + kTaps - 1;
constexpr int kWarpLines = kSide / (kThreads / kWarpSize);
constexpr int kColumns = 64, kBands = kColumns / kBandColumns;
// A chunk is this many channels of the halo. A step multiplies it by one column of taps.
constexpr int kChunkChannels = 32;
constexpr int kRowBytes = 2 * kChunkChannels, kRowVectors = kRowBytes / kVectorBytes;
constexpr int kRowsAtOnce = kThreads / kRowVectors;
constexpr int kHaloBytes = kHaloSide * kHaloSide * kRowBytes;
constexpr int kTapBytes = kColumns * kRowBytes, kStepBytes = kTaps * kTapBytes;
// Each column of taps has a stage, and two halos follow them.
constexpr int kHaloOffset = kTaps * kStepBytes;
constexpr int kSharedBytes = kHaloOffset + 2 * kHaloBytes;
static_assert(kRowsAtOnce == kBandColumns);

// Swaps a row's vectors so that the same one of eight neighbouring pixels or columns covers all banks.
__device__ __forceinline__ int swizzled_vector(int index, int vector) { return vector ^ (index / 2 % kRowVectors); }

// Keeps the compiler from holding every address made from this number in registers through the loop, and spilling.
__device__ __forceinline__ int unhoisted(int number) {
  asm volatile("" : "+r"(number));
  return number;
}

struct Patch {
  Pixel corner;
  int first_column;

  // Neighbouring blocks have the same pixels, and so share them in L2.
  __device__ __forceinline__ explicit Patch(const Product& product) {
    unsigned index = blockIdx.x;
    const auto take = [&](int64_t length, int side) {
      const auto count = static_cast<unsigned>(ceil_div(length, side));
      const unsigned place = index % count;
      index /= count;
      return static_cast<int>(place) * side;
    };
    first_column = take(product.parts[0].columns, kColumns);
    corner.x = take(product.width.output, kSide);
    corner.y = take(product.height.output, kSide);
    corner.image = index;
  }
};

// A thread's vectors lie a constant distance apart in shared memory; it is their sources that are swizzled.
template <class T>
class PatchLoader {
  static constexpr int kHaloCopies = ceil_div(kHaloSide * kHaloSide, kRowsAtOnce);

 public:
  __device__ __forceinline__ PatchLoader(const Product& product, const Patch& patch, uint32_t shared)
      : to_(shared + threadIdx.x * kVectorBytes), channels_(product.channels) {
    const int row = threadIdx.x / kRowVectors, vector = threadIdx.x % kRowVectors;
    const Pixel first{patch.corner.image, product.height.start(patch.corner.y), product.width.start(patch.corner.x)};
    x_ = static_cast<const T*>(product.x) + product.x_strides.offset(first);
#pragma unroll
    for (int i = 0; i < kHaloCopies; ++i) {
      const int y = (i * kRowsAtOnce + row) / kHaloSide, x = (i * kRowsAtOnce + row) % kHaloSide;
      const int offset = y * static_cast<int>(product.x_strides.y) + x * static_cast<int>(product.x_strides.x) +
                         swizzled_vector(x, vector) * kVectorLanes<T>;
      offsets_[i] = product.height.holds(first.y + y) && product.width.holds(first.x + x) ? offset : -1;
    }
    const Part& part = product.parts[0];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      // In the order that tile.cuh explains.
      const int64_t column = patch.first_column + band * kBandColumns + row % 8 / 2 * 8 + row / 8 * 2 + row % 2;
      weights_[band] = static_cast<const T*>(part.weight) + column * part.weight_stride +
                       swizzled_vector(row, vector) * kVectorLanes<T>;
      bands_ += column < part.columns ? 1 : 0;
    }
  }

  // Past the last channel, both write zeros.
  __device__ __forceinline__ void load_halo(int channel) const {
    const uint32_t to = to_ + kHaloOffset + channel / kChunkChannels % 2 * kHaloBytes;
#pragma unroll
    for (int i = 0; i < kHaloCopies; ++i) {
      if ((i + 1) * kThreads * kVectorBytes > kHaloBytes && (i * kThreads + threadIdx.x) * kVectorBytes >= kHaloBytes)
        break;
      const int offset = unhoisted(offsets_[i]);
      copy_async(to + i * kThreads * kVectorBytes, x_ + channel + offset, offset >= 0 && channel < channels_);
    }
  }

  __device__ __forceinline__ void load_weights(int channel, int tap_x) const {
    const int channels = unhoisted(channels_);
#pragma unroll
    for (int i = 0; i < kTaps * kBands; ++i) {
      copy_async(to_ + tap_x * kStepBytes + i * kThreads * kVectorBytes,
                 weights_[i % kBands] + ((i / kBands * kTaps + tap_x) * channels + channel),
                 channel < channels_ && i % kBands < bands_);
    }
    commit_copies();
  }

 private:
  uint32_t to_;
  int channels_;
  int bands_ = 0;  // In which this thread's column exists.
  const T* x_;
  const T* weights_[kBands];
  int offsets_[kHaloCopies];  // Negative outside the image.
};

// A warp's lines of the patch. Each line is the 16 rows of an mma, and a thread has two pixels of it.
template <class T>
class PatchSums {
 public:
  __device__ __forceinline__ PatchSums(const Product& product, const Patch& patch)
      : product_(product),
        image_(patch.corner.image),
        y_(patch.corner.y + threadIdx.x / kWarpSize * kWarpLines),
        x_(patch.corner.x + threadIdx.x % kWarpSize / 4),
        column_(patch.first_column + threadIdx.x % 4 * kThreadColumns) {}

  __device__ __forceinline__ void start() {
    if (product_.parts[0].bias) add(product_.parts[0].bias, {});
    if (product_.shift) add(product_.shift, {.image = product_.shift_stride});
    if (product_.residual) add(product_.residual, product_.residual_strides);
  }

  __device__ __forceinline__ void multiply(uint32_t halo, uint32_t weights, int tap_x) {
    const int lane = threadIdx.x % kWarpSize;
    const int x = lane % 16 + tap_x, column = lane / 16 * 8 + lane % 8;
    const uint32_t pixel = halo + (threadIdx.x / kWarpSize * kWarpLines * kHaloSide + x) * kRowBytes;
#pragma unroll
    for (int vector = 0; vector < kRowVectors; vector += 2) {
      const uint32_t lines = pixel + swizzled_vector(x, vector + lane / 16) * kVectorBytes;
      const uint32_t columns =
          weights + column * kRowBytes + swizzled_vector(column, vector + lane / 8 % 2) * kVectorBytes;
      uint32_t a[kWarpLines + kTaps - 1][4];
#pragma unroll
      for (int tap_y = 0; tap_y < kTaps; ++tap_y) {
#pragma unroll
        for (int line = tap_y == 0 ? 0 : kWarpLines + tap_y - 1; line < kWarpLines + tap_y; ++line) {
          load_matrices(a[line], lines + line * kHaloSide * kRowBytes);
        }
#pragma unroll
        for (int group = 0; group < kColumns / 8; group += 2) {
          uint32_t b[4];
          load_matrices(b, columns + tap_y * kTapBytes + group * 8 * kRowBytes);
#pragma unroll
          for (int i = 0; i < 2 * kWarpLines; ++i) {
            const int line = i % kWarpLines, second = i / kWarpLines;
            mma_16x8x16<T>(sums_[line][group + second], a[line + tap_y], b[2 * second], b[2 * second + 1]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void store() {
    for_each_vector([&](int line, int half, int band) {
      const Pixel pixel{image_, y_ + line, x_ + 8 * half};
      const int column = column_ + band * kBandColumns;
      float values[kThreadColumns];
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) values[i] = at(line, half, band, i);
      if (pixel.y < product_.height.output && pixel.x < product_.width.output && column < product_.parts[0].columns) {
        store_floats(static_cast<T*>(product_.result) + product_.result_strides.offset(pixel) + column, values);
      }
    });
  }

 private:
  __device__ __forceinline__ float& at(int line, int half, int band, int column) {
    return sums_[line][4 * band + column / 2][2 * half + column % 2];
  }

  template <class Visitor>
  __device__ __forceinline__ static void for_each_vector(Visitor visitor) {
#pragma unroll
    for (int i = 0; i < kWarpLines * 2 * kBands; ++i) visitor(i / kBands / 2, i / kBands % 2, i % kBands);
  }

  // Loads past the edge repeat the last vector: with no branch between them, many are in flight at once.
  __device__ __forceinline__ void add(const void* tensor, const PixelStrides& strides) {
    const auto within = [](int index, int64_t end) { return min(index, static_cast<int>(end) - 1); };
    for_each_vector([&](int line, int half, int band) {
      const Pixel pixel{image_, within(y_ + line, product_.height.output),
                        within(x_ + 8 * half, product_.width.output)};
      const int column = within(column_ + band * kBandColumns, product_.parts[0].columns - kThreadColumns + 1);
      float addend[kThreadColumns];
      load_floats(static_cast<const T*>(tensor) + strides.offset(pixel) + column, addend);
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) at(line, half, band, i) += addend[i];
    });
  }

  const Product& product_;
  int image_, y_, x_, column_;
  float sums_[kWarpLines][kColumns / 8][4] = {};
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) multiply_patches(const __grid_constant__ Product product) {
  extern __shared__ __align__(128) char patch_shared[];
  const uint32_t shared = shared_address(patch_shared);
  const Patch patch(product);
  const PatchLoader<T> loader(product, patch, shared);
  PatchSums<T> sums(product, patch);
  begin_kernel();

  loader.load_halo(0);
  loader.load_weights(0, 0);
  loader.load_weights(0, 1);
  sums.start();
#pragma unroll 1
  for (int channel = 0; channel < static_cast<int>(product.channels); channel += kChunkChannels) {
    const uint32_t halo = shared + kHaloOffset + channel / kChunkChannels % 2 * kHaloBytes;
#pragma unroll
    for (int tap_x = 0; tap_x < kTaps; ++tap_x) {
      // Weights are loaded two steps ahead, and a halo three.
      wait_for_copies<1>();
      __syncthreads();
      if (tap_x == 0) loader.load_halo(channel + kChunkChannels);
      loader.load_weights(tap_x == 0 ? channel : channel + kChunkChannels, (tap_x + 2) % kTaps);
      sums.multiply(halo, shared + tap_x * kStepBytes, tap_x);
    }
  }
  wait_for_copies<0>();
  sums.store();
}

int64_t block_count(const Product& product) {
  return product.images * ceil_div(product.height.output, kSide) * ceil_div(product.width.output, kSide) *
         ceil_div(product.parts[0].columns, kColumns);
}

}  // namespace

std::optional<double> patches_ns(const Product& product, int sm_count) {
  // For one step of two blocks that share an SM, and of one that has it alone.
  constexpr double kPairNs = 1900, kLoneNs = 1200;
  constexpr int64_t kEndSteps = 2;  // What a block's start and end cost.
  constexpr int64_t kMostElements = std::numeric_limits<int32_t>::max() / (2 * kHaloSide);
  const auto suits = [](const WindowAxis& axis) {
    return axis.taps == kTaps && axis.stride == 1 && axis.dilation == 1 && axis.output <= kMostElements;
  };
  const int64_t longest = std::max({product.x_strides.y, product.x_strides.x, product.width.input * product.channels,
                                    product.parts[0].columns, block_count(product)});
  if (size_bytes(product.dtype) != 2 || !suits(product.height) || !suits(product.width) || product.frame_taps != 1 ||
      product.channels % kChunkChannels != 0 || !product.has_vectors || product.activation != Activation::kNone ||
      longest > kMostElements) {
    return std::nullopt;
  }
  const int64_t blocks_on_sm = ceil_div(block_count(product), sm_count);
  const int64_t pairs = blocks_on_sm / 2;
  const int64_t steps = product.channels / kChunkChannels * kTaps + kEndSteps;
  return static_cast<double>(steps) * (static_cast<double>(pairs) * kPairNs + (blocks_on_sm % 2 == 0 ? 0 : kLoneNs));
}

void launch_multiply_patches(const Product& product, cudaStream_t stream) {
  launch_kernel(dispatch_half(product.dtype, []<class T>(T) { return &multiply_patches<T>; }), block_count(product),
                kThreads, kSharedBytes, stream, product);
}

}  // namespace headrace::cuda

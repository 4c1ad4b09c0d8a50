// Packs operands for the multiplying kernels, and folds the weights of upsampling convolutions with float32 sums.
// One read and one write of each element: bound by memory. Writes are always vectors, and so are the reads of a
// row-major weight of up to 3x3x3 taps, which is the only large thing that models pack.
#include <algorithm>

#include "backends/cuda/elements.cuh"
#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/pack.h"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = 9;
constexpr int kFoldedTaps = 16;
constexpr int kTurnedChannels = 128;
constexpr int kMostTurnedTaps = 27;
constexpr int64_t kMostGridRows = 65535;

struct Packing {
  int64_t shape[4], strides[4];
  int64_t row_vectors;
  bool is_row_major_3x3;  // With aligned whole vectors of channels.
  const void* from;
  void* to;
};

template <class T>
__device__ __forceinline__ void gather_channels(const Packing& packing, int64_t offset, int64_t channel,
                                                float (&to)[kVectorLanes<T>]) {
  const T* from = static_cast<const T*>(packing.from) + offset;
#pragma unroll
  for (int i = 0; i < kVectorLanes<T>; ++i) {
    to[i] = channel + i < packing.shape[3] ? to_float(from[(channel + i) * packing.strides[3]]) : 0.0F;
  }
}

// One vector for each thread.
template <class T>
__global__ void __launch_bounds__(kThreads) pack(const Packing packing) {
  begin_kernel();
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  uint64_t outer = index / packing.row_vectors;
  int64_t offset = 0;
#pragma unroll
  for (int axis = 2; axis > 0; --axis) {
    offset += outer % packing.shape[axis] * packing.strides[axis];
    outer /= packing.shape[axis];
  }
  if (outer >= packing.shape[0]) return;
  float values[kVectorLanes<T>];
  gather_channels<T>(packing, offset + outer * packing.strides[0], index % packing.row_vectors * kVectorLanes<T>,
                     values);
  store_floats(static_cast<T*>(packing.to) + index * kVectorLanes<T>, values);
}

template <class T>
__device__ __forceinline__ void load_taps(const Packing& packing, int64_t column, int64_t channel,
                                          float (&taps)[kTaps][kVectorLanes<T>]) {
  constexpr int kLanes = kVectorLanes<T>;
  const int64_t offset = column * packing.strides[0];
  if (packing.is_row_major_3x3) {
#pragma unroll
    for (int first = 0; first < kTaps * kLanes; first += kLanes) {
      float values[kLanes];
      load_floats(static_cast<const T*>(packing.from) + offset + channel * kTaps + first, values);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) taps[(first + i) % kTaps][(first + i) / kTaps] = values[i];
    }
    return;
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    gather_channels<T>(packing, offset + tap / 3 * packing.strides[1] + tap % 3 * packing.strides[2], channel,
                       taps[tap]);
  }
}

// On one axis, the folded tap that `tap` of three falls into.
__device__ constexpr int folded_tap(int phase, int tap) { return tap > phase ? 1 : 0; }

// All nine taps of one vector of channels for each thread.
template <class T, bool kFolds>
__global__ void __launch_bounds__(kThreads) pack_3x3(const Packing packing) {
  constexpr int kLanes = kVectorLanes<T>;
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t column = index / packing.row_vectors;
  const int64_t channel = index % packing.row_vectors * kLanes;
  begin_kernel();
  if (column >= packing.shape[0]) return;
  float taps[kTaps][kLanes];
  load_taps<T>(packing, column, channel, taps);

  constexpr int kOutputs = kFolds ? kFoldedTaps : kTaps;
  const int64_t channels = packing.row_vectors * kLanes;
  T* to = static_cast<T*>(packing.to) + column * kOutputs * channels + channel;
#pragma unroll
  for (int output = 0; output < kOutputs; ++output) {
    if constexpr (kFolds) {
      float sums[kLanes] = {};
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (2 * folded_tap(output / 8, tap / 3) + folded_tap(output / 4 % 2, tap % 3) != output % 4) continue;
#pragma unroll
        for (int i = 0; i < kLanes; ++i) sums[i] += taps[tap][i];
      }
      store_floats(to + output * channels, sums);
    } else {
      store_floats(to + output * channels, taps[output]);
    }
  }
}

// A weight whose taps are innermost: a block turns all taps of kTurnedChannels channels in shared memory. The grid is
// columns, then runs of channels.
template <class T>
__global__ void __launch_bounds__(kThreads) pack_turning(const Packing packing) {
  constexpr int kLanes = kVectorLanes<T>;
  __shared__ __align__(kVectorBytes) T tile[kTurnedChannels * kMostTurnedTaps];
  const int taps = packing.shape[1] * packing.shape[2];
  const int64_t first = int64_t{blockIdx.y} * kTurnedChannels;
  const int vectors = min(packing.shape[3] - first, int64_t{kTurnedChannels}) / kLanes;
  const T* from = static_cast<const T*>(packing.from) + blockIdx.x * packing.strides[0] + first * taps;
  T* to = static_cast<T*>(packing.to) + int64_t{blockIdx.x} * taps * packing.shape[3] + first;
  begin_kernel();
  for (int i = threadIdx.x; i < vectors * taps; i += kThreads) {
    reinterpret_cast<uint4*>(tile)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < vectors * taps; i += kThreads) {
    const int tap = i / vectors, channel = i % vectors * kLanes;
    float values[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = to_float(tile[(channel + lane) * taps + tap]);
    store_floats(to + tap * packing.shape[3] + channel, values);
  }
}

// Whether [columns, taps_h, taps_w, channels] lies as PyTorch keeps a weight, in aligned vectors of channels.
bool has_taps_innermost(const Layout& layout) {
  return (layout.shape[1] == 1 || layout.strides[1] == layout.shape[2]) &&
         (layout.shape[2] == 1 || layout.strides[2] == 1) && layout.strides[3] == layout.shape[1] * layout.shape[2] &&
         layout.shape[3] == packed_channels(layout) && layout.alignment_bytes == kVectorBytes &&
         layout.strides[0] * size_bytes(layout.dtype) % kVectorBytes == 0;
}

Packing describe_packing(const Layout& layout, const void* from, void* to) {
  Packing packing{.row_vectors = packed_channels(layout) * size_bytes(layout.dtype) / kVectorBytes,
                  .is_row_major_3x3 = is_row_major_3x3(layout),
                  .from = from,
                  .to = to};
  std::copy_n(layout.shape.begin(), 4, packing.shape);
  std::copy_n(layout.strides.begin(), 4, packing.strides);
  return packing;
}

// `vectors_per_thread` is how many of the layout's a thread reads.
void launch_packing(void (*kernel)(Packing), int vectors_per_thread, const Layout& layout, const void* from, void* to,
                    cudaStream_t stream) {
  const Packing packing = describe_packing(layout, from, to);
  const int64_t threads = layout.elements() / layout.shape[3] * packing.row_vectors / vectors_per_thread;
  launch_kernel(kernel, ceil_div(threads, kThreads), kThreads, 0, stream, packing);
}

}  // namespace

bool is_row_major_3x3(const Layout& layout) {
  return layout.shape[1] == 3 && layout.shape[2] == 3 && has_taps_innermost(layout);
}

void launch_pack(const Layout& layout, const void* from, void* to, cudaStream_t stream) {
  dispatch_float(layout.dtype, [&](auto element) {
    using T = decltype(element);
    const bool by_taps = is_row_major_3x3(layout);
    const int64_t taps = layout.shape[1] * layout.shape[2];
    const int64_t runs = ceil_div(layout.shape[3], kTurnedChannels);
    if (!by_taps && taps > 1 && taps <= kMostTurnedTaps && runs <= kMostGridRows && has_taps_innermost(layout)) {
      launch_kernel(pack_turning<T>, dim3(layout.shape[0], runs), kThreads, 0, stream,
                    describe_packing(layout, from, to));
      return;
    }
    launch_packing(by_taps ? pack_3x3<T, false> : pack<T>, by_taps ? kTaps : 1, layout, from, to, stream);
  });
}

void launch_fold(const Layout& layout, const void* from, void* to, cudaStream_t stream) {
  dispatch_float(layout.dtype, [&](auto element) {
    launch_packing(pack_3x3<decltype(element), true>, kTaps, layout, from, to, stream);
  });
}

}  // namespace headrace::cuda

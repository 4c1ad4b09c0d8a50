// Nearest-neighbour resizing and pooling of channels-last images with any outer strides. A thread makes up to 16 bytes
// of one pixel, and pools in float32. The cache serves repeated reads, so both are memory-bound: x once, the result
// once.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

// Positions in AxisValues.
constexpr int kColumn = 1;
constexpr int kRow = 2;

// In words.
struct Images {
  IndexSpace result;
  AxisValues x_strides, result_strides;
  int64_t x_height, x_width;

  Images(const KernelSpec& spec, int64_t bytes)
      : result(in_words(spec.result, bytes).shape),
        x_strides(AxisValues::from(in_words(*spec.operands[0], bytes).strides)),
        result_strides(AxisValues::from(in_words(spec.result, bytes).strides)),
        x_height(spec.operands[0]->shape[1]),
        x_width(spec.operands[0]->shape[2]) {}

  // The word of x in the image and channels of `place`.
  __device__ int64_t x_offset(AxisValues place, int64_t row, int64_t column) const {
    place.values[kRow] = row;
    place.values[kColumn] = column;
    return result.offset(place, x_strides);
  }
};

int64_t shared_word_bytes(const KernelSpec& spec) {
  return std::min(word_bytes(*spec.operands[0]), word_bytes(spec.result));
}

__device__ int64_t nearest(int64_t index, float step, int64_t length) {
  return min(static_cast<int64_t>(static_cast<float>(index) * step), length - 1);
}

template <class Word>
__global__ void __launch_bounds__(kItemThreads)
    resize_nearest(const __grid_constant__ Images images, ResizeNearest op, const Word* x, Word* result) {
  begin_kernel();
  if (thread_number() >= images.result.count()) return;
  const AxisValues place = images.result.coordinates(thread_number());
  const int64_t row = nearest(place.values[kRow], op.step[0], images.x_height);
  const int64_t column = nearest(place.values[kColumn], op.step[1], images.x_width);
  result[images.result.offset(place, images.result_strides)] = x[images.x_offset(place, row, column)];
}

template <class T, int kLanes>
__global__ void __launch_bounds__(kItemThreads)
    pool(const __grid_constant__ Images images, Pool2d op, const T* x, T* result) {
  begin_kernel();
  if (thread_number() >= images.result.count()) return;
  const AxisValues place = images.result.coordinates(thread_number());
  const int64_t top = place.values[kRow] * op.stride[0] - op.pad[0];
  const int64_t left = place.values[kColumn] * op.stride[1] - op.pad[1];
  const bool is_max = op.kind == Pool2d::Kind::kMax;
  float pooled[kLanes];
  for (float& value : pooled) value = is_max ? -INFINITY : 0;
  for (int64_t row = max(top, int64_t{0}); row < min(top + op.window[0], images.x_height); ++row) {
#pragma unroll 1
    for (int64_t column = max(left, int64_t{0}); column < min(left + op.window[1], images.x_width); ++column) {
      float values[kLanes];
      load_floats(x + images.x_offset(place, row, column) * kLanes, values);
#pragma unroll
      for (int i = 0; i < kLanes; ++i) pooled[i] = is_max ? max_or_nan(pooled[i], values[i]) : pooled[i] + values[i];
    }
  }
  const float scale = is_max ? 1 : 1 / static_cast<float>(op.window[0] * op.window[1]);
  transform(pooled, [&](float value) { return value * scale; });
  store_floats(result + images.result.offset(place, images.result_strides) * kLanes, pooled);
}

template <class T, class OpType>
std::unique_ptr<Kernel> bind(void (*kernel)(Images, OpType, const T*, T*), const Images& images, const OpType& op) {
  return make_kernel(OpType::kName, [=](const Launch& launch) {
    launch_kernel(kernel, blocks_for(images.result.count()), kItemThreads, 0, stream_of(launch.queue), images, op,
                  static_cast<const T*>(launch.operands[0]), static_cast<T*>(launch.result));
  });
}

}  // namespace

std::unique_ptr<Kernel> prepare(const ResizeNearest& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const int64_t bytes = shared_word_bytes(spec);
  return dispatch_word(bytes, [&]<class Word>(Word) { return bind(resize_nearest<Word>, Images(spec, bytes), op); });
}

std::unique_ptr<Kernel> prepare(const Pool2d& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  return dispatch_float(spec.result.dtype, [&]<class T>(T) {
    if (shared_word_bytes(spec) == kVectorBytes) return bind(pool<T, kVectorLanes<T>>, Images(spec, kVectorBytes), op);
    return bind(pool<T, 1>, Images(spec, sizeof(T)), op);
  });
}

}  // namespace headrace::cuda

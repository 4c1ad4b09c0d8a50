// Both steps of a group norm's gradient, with the activation's slope and the residual fused; float32 arithmetic.
// The sums read x and dy once. The gradient reads them again, mostly from L2, and writes once. With SiLU each does
// about 20 instructions for an element, which takes as long as the memory does.
#include "backends/cuda/gradients/column_sums.cuh"
#include "backends/cuda/gradients/gradients.h"
#include "backends/cuda/gradients/slopes.cuh"
#include "backends/cuda/norms/norm_tensors.cuh"
#include "backends/cuda/reductions/team.cuh"

namespace headrace::cuda {
namespace {

using Step = GroupNormGradient;
static_assert(size_t{Step::kX} == GroupNormSums::kX && size_t{Step::kDy} == GroupNormSums::kDy &&
              size_t{Step::kWeight} == GroupNormSums::kWeight && size_t{Step::kBias} == GroupNormSums::kBias &&
              size_t{Step::kMoments} == GroupNormSums::kMoments);

constexpr int kRowsInThread = 4;

struct alignas(16) Channel {
  float scale, shift;  // They normalise x.
  float weight, bias;
};

// What both steps read.
template <class T>
struct NormOperands {
  const T *x, *dy;
  const void *weight, *bias;  // Either may be null.
  const float* moments;
  RowStrides x_strides, dy_strides;
  int64_t moments_image_stride, moments_group_stride;
  Divisor group_channels;
  float epsilon;
  Activation activation;
  bool wide_affine;

  NormOperands(const auto& op, const KernelSpec& spec)
      : x_strides(RowStrides::of(*spec.operands[Step::kX])),
        dy_strides(RowStrides::of(*spec.operands[Step::kDy])),
        moments_image_stride(spec.operands[Step::kMoments]->strides[0]),
        moments_group_stride(spec.operands[Step::kMoments]->strides[2]),
        group_channels(spec.operands[Step::kX]->shape[2] / op.groups),
        epsilon(op.epsilon),
        activation(op.activation),
        wide_affine(has_wide_affine(spec, Step::kWeight, 2)) {}

  NormOperands bound_to(const Launch& launch) const {
    NormOperands bound = *this;
    bound.x = static_cast<const T*>(launch.operands[Step::kX]);
    bound.dy = static_cast<const T*>(launch.operands[Step::kDy]);
    bound.weight = launch.operands[Step::kWeight];
    bound.bias = launch.operands[Step::kBias];
    bound.moments = static_cast<const float*>(launch.operands[Step::kMoments]);
    return bound;
  }

  __device__ __forceinline__ int64_t group_of(int64_t channel) const {
    group_channels.divide(channel);
    return channel;
  }
  __device__ __forceinline__ float element(const void* row, int64_t channel) const {
    return wide_affine ? static_cast<const float*>(row)[channel] : to_float(static_cast<const T*>(row)[channel]);
  }
  __device__ __forceinline__ float weight_of(int64_t channel) const {
    return weight == nullptr ? 1 : element(weight, channel);
  }
  __device__ __forceinline__ Channel describe(int64_t image, int64_t channel) const {
    const float* group = moments + image * moments_image_stride + group_of(channel) * moments_group_stride;
    const float scale = rsqrtf(group[GroupMoments::kVariance] + epsilon);
    return {scale, -group[GroupMoments::kMean] * scale, weight_of(channel),
            bias == nullptr ? 0 : element(bias, channel)};
  }
};

// One thread's vector of channels, down the rows of a block. The Terms of the sums.
template <class T, int kVectorSize>
class NormColumn {
 public:
  static constexpr int kLanes = kVectorSize, kPlanes = 2, kRowsInFlight = kRowsInThread;
  using Arguments = NormOperands<T>;
  struct Row {
    Vector<T, kLanes> x, dy;
  };

  __device__ __forceinline__ NormColumn(const Arguments& operands, const ColumnTiling& tiling,
                                        const ColumnPlace<kLanes>& place)
      : operands_(operands),
        tiling_(tiling),
        place_(place),
        x_(place.within(operands.x, operands.x_strides)),
        dy_(place.within(operands.dy, operands.dy_strides)) {}

  __device__ __forceinline__ Row load(int row) const {
    return {Vector<T, kLanes>::load(x_ + row * operands_.x_strides.row),
            Vector<T, kLanes>::load(dy_ + row * operands_.dy_strides.row)};
  }

  // `meanwhile` runs while the channels' numbers are on their way, and a barrier of the block follows it.
  template <class Work>
  __device__ __forceinline__ void set_up(Work meanwhile) {
    __shared__ Channel of_block[kLanes][kMostBlockColumns];
    const bool describes = threadIdx.x < tiling_.columns() * kLanes;
    Channel channel{};
    if (describes)
      channel = operands_.describe(place_.image, min(place_.first_channel + threadIdx.x, tiling_.width - 1));
    meanwhile();
    if (describes) of_block[threadIdx.x % kLanes][threadIdx.x / kLanes] = channel;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLanes; ++i) channels_[i] = of_block[i][threadIdx.x & (tiling_.columns() - 1)];
  }
  __device__ __forceinline__ void set_up() {
    set_up([] {});
  }

  // The normalised x, and the gradient of the activation's argument.
  __device__ __forceinline__ void unpack(const Row& row, float (&normalised)[kLanes], float (&dz)[kLanes]) const {
    row.x.unpack(normalised);
    row.dy.unpack(dz);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) normalised[i] = normalised[i] * channels_[i].scale + channels_[i].shift;
    go_through(operands_.activation, dz,
               [&](int i) { return normalised[i] * channels_[i].weight + channels_[i].bias; });
  }

  __device__ __forceinline__ void add(const Row& row, float (&sums)[kPlanes][kLanes]) const {
    float normalised[kLanes], dz[kLanes];
    unpack(row, normalised, dz);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      sums[0][i] += dz[i];
      sums[1][i] += dz[i] * normalised[i];
    }
  }

  __device__ __forceinline__ const Channel& channel(int lane) const { return channels_[lane]; }

 private:
  const Arguments& operands_;
  const ColumnTiling& tiling_;
  const ColumnPlace<kLanes>& place_;
  const T *x_, *dy_;
  Channel channels_[kLanes];
};

template <class T>
struct GradientTensors {
  const float* sums;
  const T* residual;  // May be null.
  T* result;
  RowStrides sums_strides, residual_strides, result_strides;
  float share;  // Of one element in its group.
};

// A chunk has at most kRowsInThread rows for each thread.
template <class T, int kLanes>
__global__ void __launch_bounds__(kColumnThreads, 2)
    group_norm_gradient(ColumnTiling tiling, const __grid_constant__ NormOperands<T> operands,
                        GradientTensors<T> tensors) {
  // For each channel, its group's means of the normalised x's gradient and of that times the normalised x.
  __shared__ float2 means[kLanes][kMostBlockColumns];
  using Column = NormColumn<T, kLanes>;
  const ColumnPlace<kLanes> place(tiling);
  Column column(operands, tiling, place);
  const auto for_each_row = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kRowsInThread; ++i) {
      if (i * tiling.rows_at_once() < place.rows_left) visit(i, i * tiling.rows_at_once());
    }
  };
  const T* residual = place.within(tensors.residual, tensors.residual_strides);
  const int64_t end_channel = min(place.first_channel + tiling.columns() * kLanes, tiling.width);
  const int64_t group_channels = operands.group_channels.value();
  const int64_t first_of_warp = (operands.group_of(place.first_channel) + threadIdx.x / kWarpSize) * group_channels;
  begin_kernel();

  typename Column::Row rows[kRowsInThread] = {};
  Vector<T, kLanes> residuals[kRowsInThread] = {};
  for_each_row([&](int i, int row) {
    rows[i] = column.load(row);
    if (tensors.residual != nullptr)
      residuals[i] = Vector<T, kLanes>::load(residual + row * tensors.residual_strides.row);
  });
  column.set_up([&] {
    const float* sums = tensors.sums + place.image * tensors.sums_strides.image;
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int64_t first = first_of_warp; first < end_channel; first += kColumnThreads / kWarpSize * group_channels) {
      float2 total{0, 0};
#pragma unroll 1
      for (int64_t channel = first + lane; channel < first + group_channels; channel += kWarpSize) {
        const float weight = operands.weight_of(channel);
        total = {total.x + weight * sums[channel], total.y + weight * sums[tensors.sums_strides.row + channel]};
      }
      total = reduce_lanes(total, kWarpSize, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
      const int end = min(first + group_channels, end_channel) - place.first_channel;
#pragma unroll 1
      for (int i = max(first - place.first_channel, int64_t{0}) + lane; i < end; i += kWarpSize) {
        means[i % kLanes][i / kLanes] = {total.x * tensors.share, total.y * tensors.share};
      }
    }
  });

  T* result = place.within(tensors.result, tensors.result_strides);
  for_each_row([&](int i, int row) {
    float normalised[kLanes], dz[kLanes], dx[kLanes];
    column.unpack(rows[i], normalised, dz);
    residuals[i].unpack(dx);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const Channel& channel = column.channel(lane);
      const float2 mean = means[lane][threadIdx.x & (tiling.columns() - 1)];
      dx[lane] += (dz[lane] * channel.weight - mean.x - normalised[lane] * mean.y) * channel.scale;
    }
    store_floats(result + row * tensors.result_strides.row, dx);
  });
}

template <class T, int kLanes>
std::unique_ptr<Kernel> prepare_sums(const GroupNormSums& op, const KernelSpec& spec, int sm_count) {
  const ColumnTiling tiling = tile_columns(spec.operands[Step::kX]->shape, kLanes, 2 * kRowsInThread, sm_count);
  const SumsTarget target{nullptr, DType::kFloat32, DType::kFloat32, 2, spec.result.strides[0], spec.result.strides[1]};
  return prepare_column_sums<NormColumn<T, kLanes>>(
      tiling.chunks > 1 ? "group_norm_sums_chunks" : "group_norm_sums_whole", tiling, target, sm_count,
      [operands = NormOperands<T>(op, spec)](const Launch& launch) { return operands.bound_to(launch); });
}

template <class T, int kLanes>
std::unique_ptr<Kernel> prepare_gradient(const GroupNormGradient& op, const KernelSpec& spec, int sm_count) {
  constexpr int kColumnShift = 3;
  const Shape& shape = spec.result.shape;
  ColumnTiling tiling{shape[0], shape[1], shape[2], kColumnShift,
                      static_cast<unsigned>(ceil_div(shape[2], kLanes << kColumnShift))};
  // Fewer rows for each thread where that reaches more SMs.
  const int64_t lines = tiling.images * tiling.spans * ceil_div(tiling.rows, tiling.rows_at_once());
  tiling.chunk_rows = std::min<int64_t>(ceil_div(lines, 2 * sm_count), kRowsInThread) * tiling.rows_at_once();
  tiling.chunks = static_cast<unsigned>(ceil_div(tiling.rows, tiling.chunk_rows));
  const std::optional<Layout>& residual = spec.operands[Step::kResidual];
  const GradientTensors<T> unbound{.sums_strides = RowStrides::of(*spec.operands[Step::kSums]),
                                   .residual_strides = residual ? RowStrides::of(*residual) : RowStrides{},
                                   .result_strides = RowStrides::of(spec.result),
                                   .share = 1 / static_cast<float>(shape[1] * (shape[2] / op.groups))};
  return make_kernel(kLanes > 1 ? "group_norm_gradient_vectors" : "group_norm_gradient_elements",
                     [=, operands = NormOperands<T>(op, spec)](const Launch& launch) {
                       GradientTensors<T> tensors = unbound;
                       tensors.sums = static_cast<const float*>(launch.operands[Step::kSums]);
                       tensors.residual = static_cast<const T*>(launch.operands[Step::kResidual]);
                       tensors.result = static_cast<T*>(launch.result);
                       launch_kernel(group_norm_gradient<T, kLanes>, tiling.grid(), kColumnThreads, 0,
                                     stream_of(launch.queue), tiling, operands.bound_to(launch), tensors);
                     });
}

bool reads_vectors(const KernelSpec& spec) {
  return spec.operands[Step::kX]->has_vector_rows() && spec.operands[Step::kDy]->has_vector_rows();
}

}  // namespace

std::unique_ptr<Kernel> prepare(const GroupNormSums& op, const KernelSpec& spec, const DeviceInfo& device) {
  return dispatch_float(spec.operands[Step::kX]->dtype, [&]<class T>(T) {
    return (reads_vectors(spec) ? prepare_sums<T, kVectorLanes<T>> : prepare_sums<T, 1>)(op, spec, device.sm_count);
  });
}

std::unique_ptr<Kernel> prepare(const GroupNormGradient& op, const KernelSpec& spec, const DeviceInfo& device) {
  const std::optional<Layout>& residual = spec.operands[Step::kResidual];
  const bool vectors =
      reads_vectors(spec) && spec.result.has_vector_rows() && (!residual || residual->has_vector_rows());
  return dispatch_float(spec.result.dtype, [&]<class T>(T) {
    return (vectors ? prepare_gradient<T, kVectorLanes<T>> : prepare_gradient<T, 1>)(op, spec, device.sm_count);
  });
}

}  // namespace headrace::cuda

// Casts a weight and puts it in the order that the products read. One read and one write of each element: bound by
// memory. Dense weights with aligned channels move as vectors both ways, and anything else element by element.
#include "backends/cuda/elements.cuh"
#include "backends/cuda/gradients/gradients.h"
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTaps = 9;

template <class To, class From, int kLanes>
__device__ __forceinline__ Vector<To, kLanes> cast(const Vector<From, kLanes>& vector) {
  if constexpr (std::is_same_v<To, From>) {
    return vector;
  } else {
    float values[kLanes];
    vector.unpack(values);
    return Vector<To, kLanes>::pack(values);
  }
}

// As many elements as make one vector of the wider type.
template <class From, class To>
constexpr int kCastLanes = std::min(kVectorLanes<From>, kVectorLanes<To>);

// The result's runs of kLanes elements, and where each lies in both tensors.
struct Runs {
  IndexSpace space;
  AxisValues from_strides, to_strides;
  int64_t from_offset;
};

constexpr int kRunsInThread = 4;

template <class From, class To, int kLanes>
__global__ void __launch_bounds__(kThreads) pack_runs(Runs runs, const From* from, To* to) {
  const int64_t first = int64_t{blockIdx.x} * kRunsInThread * kThreads + threadIdx.x;
  int64_t from_offsets[kRunsInThread], to_offsets[kRunsInThread];
#pragma unroll
  for (int i = 0; i < kRunsInThread; ++i) {
    // Threads past the end repeat the last run.
    const AxisValues place = runs.space.coordinates(min(first + i * kThreads, runs.space.count() - 1));
    from_offsets[i] = runs.from_offset + runs.space.offset(place, runs.from_strides);
    to_offsets[i] = runs.space.offset(place, runs.to_strides);
  }
  begin_kernel();
  Vector<From, kLanes> vectors[kRunsInThread];
#pragma unroll
  for (int i = 0; i < kRunsInThread; ++i) vectors[i] = Vector<From, kLanes>::load(from + from_offsets[i]);
#pragma unroll
  for (int i = 0; i < kRunsInThread; ++i) {
    if (first + i * kThreads < runs.space.count()) cast<To>(vectors[i]).store(to + to_offsets[i]);
  }
}

// Row-major [out, in, 9] -> row-major [out, 9, in]. A thread writes all taps of one vector of channels, a unit, and a
// warp reads its units together.
template <class From, class To>
__global__ void __launch_bounds__(kThreads) pack_taps(int64_t units, Divisor row_units, const From* from, To* to) {
  constexpr int kLanes = kVectorLanes<To>;
  constexpr int kReadLanes = kCastLanes<From, To>;
  constexpr int kReads = kTaps * kLanes / kReadLanes;
  __shared__ Vector<To> tiles[kWarps][kWarpSize * kTaps];
  auto& tile = tiles[threadIdx.x / kWarpSize];
  const int lane = threadIdx.x % kWarpSize;
  const int64_t first_unit = thread_number() - lane;
  const int reads = min(units - first_unit, int64_t{kWarpSize}) * kReads;
  from += first_unit * kTaps * kLanes + lane * kReadLanes;
  int64_t out = thread_number();
  const int64_t channel = row_units.divide(out) * kLanes;
  const int64_t channels = row_units.value() * kLanes;
  begin_kernel();

  Vector<From, kReadLanes> read[kReads] = {};
#pragma unroll
  for (int i = 0; i < kReads; ++i) {
    if (i * kWarpSize + lane < reads) read[i] = Vector<From, kReadLanes>::load(from + i * kWarpSize * kReadLanes);
  }
#pragma unroll
  for (int i = 0; i < kReads; ++i)
    reinterpret_cast<Vector<To, kReadLanes>*>(tile)[i * kWarpSize + lane] = cast<To>(read[i]);
  __syncwarp();
  if (thread_number() >= units) return;
  float values[kTaps][kLanes];
#pragma unroll
  for (int i = 0; i < kTaps; ++i) Vector<To>(tile[lane * kTaps + i]).unpack(values[i]);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    float channels_of_tap[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      channels_of_tap[i] = values[(i * kTaps + tap) / kLanes][(i * kTaps + tap) % kLanes];
    store_floats(to + (out * kTaps + tap) * channels + channel, channels_of_tap);
  }
}

// A matrix [outs, length] whose rows are [in, taps] or [taps, in] -> [in, reversed taps, outs].
struct Turn {
  int64_t outs, length, from_stride;
  Divisor column_blocks, inner;
  int64_t first_offset, outer_stride, inner_stride;  // Where each column goes.
};

// A thread turns one vector of the weight by one of the result in its registers. A warp reads eight vectors of each
// row and writes four of each column, and a block's warps follow one another down the rows. Each quarter of a warp
// is two vectors across, so that both its reads and its writes fill whole sectors.
constexpr int kTurnedAcross = 8;
constexpr int kTurnedDown = kThreads / kTurnedAcross;

template <class From, class To>
__global__ void __launch_bounds__(kThreads) pack_turned(Turn turn, const From* from, To* to) {
  constexpr int kColumns = kVectorLanes<From>, kRows = kVectorLanes<To>;
  const unsigned across = threadIdx.x % 2 + threadIdx.x % kWarpSize / 8 * 2;
  const unsigned down = threadIdx.x % 8 / 2 + threadIdx.x / kWarpSize * 4;
  int64_t block = blockIdx.x;
  const int64_t column = (turn.column_blocks.divide(block) * kTurnedAcross + across) * kColumns;
  const int64_t row = (block * kTurnedDown + down) * kRows;
  int64_t outer = column;
  int64_t inner = turn.inner.divide(outer);
  begin_kernel();
  if (row >= turn.outs || column >= turn.length) return;
  Vector<From> read[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) read[i] = Vector<From>::load(from + (row + i) * turn.from_stride + column);
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
    float turned[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float values[kColumns];
      read[i].unpack(values);
      turned[i] = values[j];
    }
    store_floats(to + turn.first_offset + outer * turn.outer_stride + inner * turn.inner_stride + row, turned);
    if (++inner < turn.inner.value()) continue;
    inner = 0;
    ++outer;
  }
}

template <class From, class To, class... Sizes>
std::unique_ptr<Kernel> bind(std::string_view name, auto kernel, dim3 grid, Sizes... sizes) {
  return make_kernel(name, [=](const Launch& launch) {
    launch_kernel(kernel, grid, kThreads, 0, stream_of(launch.queue), sizes...,
                  static_cast<const From*>(launch.operands[0]), static_cast<To*>(launch.result));
  });
}

Layout with_axes(const Layout& layout, const Axes& order) {
  return {layout.dtype, permuted(layout.shape, order), permuted(layout.strides, order), layout.alignment_bytes};
}

// The weight as [out, everything else], if that has aligned vectors.
std::optional<Layout> as_matrix(const Layout& weight) {
  const Shape shape{weight.shape[0], weight.elements() / weight.shape[0]};
  const std::optional<Strides> strides = reshape_strides(weight.shape, weight.strides, shape);
  if (!strides) return std::nullopt;
  const Layout matrix{weight.dtype, shape, *strides, weight.alignment_bytes};
  return matrix.has_vector_rows() ? std::optional(matrix) : std::nullopt;
}

template <class From, class To>
std::unique_ptr<Kernel> prepare_turned(const Layout& weight, const Layout& result) {
  const std::optional<Layout> taps_last = as_matrix(weight);
  const std::optional<Layout> matrix = taps_last ? taps_last : as_matrix(with_axes(weight, {0, 2, 3, 1}));
  if (!matrix || !result.has_vector_rows() || !result.is_row_major()) return nullptr;
  const int64_t outs = weight.shape[0], taps = weight.shape[2] * weight.shape[3];
  const int64_t column_blocks = ceil_div(matrix->shape[1], kTurnedAcross * kVectorLanes<From>);
  const Turn turn{.outs = outs,
                  .length = matrix->shape[1],
                  .from_stride = matrix->strides[0],
                  .column_blocks = Divisor(column_blocks),
                  .inner = Divisor(taps_last ? taps : weight.shape[1]),
                  .first_offset = (taps - 1) * outs,
                  .outer_stride = taps_last ? taps * outs : -outs,
                  .inner_stride = taps_last ? -outs : taps * outs};
  return bind<From, To>("pack_weight_turned", pack_turned<From, To>,
                        column_blocks * ceil_div(outs, kTurnedDown * kVectorLanes<To>), turn);
}

template <class From, class To>
std::unique_ptr<Kernel> prepare_taps(const Layout& weight, const Layout& result) {
  if (weight.shape[2] * weight.shape[3] != kTaps || !weight.is_row_major() || weight.alignment_bytes < kVectorBytes ||
      !result.is_row_major() || !result.has_vector_rows()) {
    return nullptr;
  }
  const int64_t row_units = weight.shape[1] / kVectorLanes<To>;
  const int64_t units = weight.shape[0] * row_units;
  return bind<From, To>("pack_weight_taps", pack_taps<From, To>, blocks_for(units, kThreads), units,
                        Divisor(row_units));
}

template <class From, class To>
std::unique_ptr<Kernel> prepare_runs(const PackWeight& op, const Layout& weight, const Layout& result) {
  std::vector<Layout> both{result, with_axes(weight, op.transposed ? Axes{1, 2, 3, 0} : Axes{0, 2, 3, 1})};
  if (!op.transposed) both = coalesce(both);
  const bool vectors = both[0].has_vector_rows() && both[1].has_vector_rows();
  constexpr int kLanes = kCastLanes<From, To>;
  for (Layout& layout : both) {
    layout.shape.back() /= vectors ? kLanes : 1;
    layout.strides.back() *= vectors ? kLanes : 1;
  }
  Layout& from = both[1];
  int64_t from_offset = 0;
  for (size_t axis = 1; op.transposed && axis <= 2; ++axis) {
    from_offset += (from.shape[axis] - 1) * from.strides[axis];
    from.strides[axis] = -from.strides[axis];
  }
  const Runs runs{IndexSpace(from.shape), AxisValues::from(from.strides), AxisValues::from(both[0].strides),
                  from_offset};
  return bind<From, To>(vectors ? "pack_weight_vectors" : "pack_weight_elements",
                        vectors ? pack_runs<From, To, kLanes> : pack_runs<From, To, 1>,
                        blocks_for(runs.space.count(), kRunsInThread * kThreads), runs);
}

}  // namespace

std::unique_ptr<Kernel> prepare(const PackWeight& op, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const Layout& weight = *spec.operands[0];
  return dispatch_float(weight.dtype, [&]<class From>(From) {
    return dispatch_float(op.dtype, [&]<class To>(To) {
      auto kernel = (op.transposed ? prepare_turned<From, To> : prepare_taps<From, To>)(weight, spec.result);
      return kernel ? std::move(kernel) : prepare_runs<From, To>(op, weight, spec.result);
    });
  });
}

}  // namespace headrace::cuda

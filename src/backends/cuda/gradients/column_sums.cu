// Sums down the columns, in float32. One read of each element: bound by memory, or when small by its latency.
#include "backends/cuda/gradients/column_sums.cuh"
#include "backends/cuda/gradients/gradients.h"

namespace headrace::cuda {
namespace {

// Two rounds of loads cost about as much as a second launch.
constexpr int64_t kMostRowsInThread = 16;
constexpr int kChunkLanes = kVectorLanes<float>;

template <class T, int kVectorSize>
class Elements {
 public:
  static constexpr int kLanes = kVectorSize, kPlanes = 1, kRowsInFlight = 8;
  using Row = Vector<T, kLanes>;
  struct Arguments {
    const T* x;
    RowStrides strides;
  };

  __device__ __forceinline__ Elements(const Arguments& arguments, const ColumnTiling&, const ColumnPlace<kLanes>& place)
      : x_(place.within(arguments.x, arguments.strides)), stride_(arguments.strides.row) {}

  __device__ __forceinline__ Row load(int row) const { return Row::load(x_ + row * stride_); }
  __device__ __forceinline__ void set_up() const {}
  __device__ __forceinline__ void add(const Row& row, float (&sums)[1][kLanes]) const {
    float values[kLanes];
    row.unpack(values);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) sums[0][i] += values[i];
  }

 private:
  const T* x_;
  int64_t stride_;
};

ColumnTiling with_columns(const Shape& shape, int lanes, int column_shift) {
  const auto spans = static_cast<unsigned>(ceil_div(shape[2], int64_t{lanes} << column_shift));
  return {shape[0], shape[1], shape[2], column_shift, spans, 1, shape[1]};
}

// The widest blocks that still reach every SM, or whose threads have one row at most. Two vectors fill a sector.
ColumnTiling tile_whole_columns(const Shape& shape, int lanes, int sm_count) {
  for (int shift = std::countr_zero<unsigned>(kMostBlockColumns);; --shift) {
    const ColumnTiling tiling = with_columns(shape, lanes, shift);
    if (shift == 1 || tiling.grid().x >= sm_count || tiling.rows <= tiling.rows_at_once()) return tiling;
  }
}

template <class T, int kLanes>
std::unique_ptr<Kernel> prepare_elements(const KernelSpec& spec, int sm_count) {
  const Layout& x = *spec.operands[0];
  const ColumnTiling tiling = tile_columns(x.shape, kLanes, kMostRowsInThread, sm_count);
  const SumsTarget target{nullptr, spec.result.dtype, x.dtype, 1, spec.result.strides[0]};
  using Terms = Elements<T, kLanes>;
  return prepare_column_sums<Terms>(
      tiling.chunks > 1 ? "column_sums_chunks" : "column_sums_whole", tiling, target, sm_count,
      [strides = RowStrides::of(x)](const Launch& launch) {
        return typename Terms::Arguments{static_cast<const T*>(launch.operands[0]), strides};
      });
}

}  // namespace

ColumnTiling tile_columns(const Shape& shape, int lanes, int64_t most_rows_in_thread, int sm_count) {
  constexpr int kLineShift = 3;  // Eight vectors are a line of the cache.
  constexpr int64_t kBlocksOnSm = 2;
  constexpr int64_t kMostChunkRows = int64_t{1} << 30;
  const ColumnTiling whole = tile_whole_columns(shape, lanes, sm_count);
  if (whole.rows <= most_rows_in_thread * whole.rows_at_once()) return whole;
  ColumnTiling tiling = with_columns(shape, lanes, kLineShift);
  const int64_t chunks = std::max<int64_t>(kBlocksOnSm * sm_count / tiling.grid().x, 1);
  tiling.chunk_rows = std::min(round_up(ceil_div(tiling.rows, chunks), tiling.rows_at_once()), kMostChunkRows);
  tiling.chunks = static_cast<unsigned>(ceil_div(tiling.rows, tiling.chunk_rows));
  return tiling;
}

ColumnTiling tile_chunk_sums(const ColumnTiling& tiling, int planes, int sm_count) {
  return tile_whole_columns({tiling.images * planes, tiling.chunks, tiling.width},
                            tiling.width % kChunkLanes == 0 ? kChunkLanes : 1, sm_count);
}

void launch_chunk_sums(const ColumnTiling& of_chunks, const float* chunks, const SumsTarget& target,
                       cudaStream_t stream) {
  const auto launch = [&](auto kernel) {
    launch_kernel(kernel, of_chunks.grid(), kColumnThreads, 0, stream, of_chunks,
                  {chunks, {of_chunks.rows * of_chunks.width, of_chunks.width}}, target);
  };
  if (of_chunks.width % kChunkLanes == 0) return launch(sum_columns<Elements<float, kChunkLanes>>);
  launch(sum_columns<Elements<float, 1>>);
}

std::unique_ptr<Kernel> prepare(const ColumnSums& /*op*/, const KernelSpec& spec, const DeviceInfo& device) {
  const Layout& x = *spec.operands[0];
  return dispatch_float(x.dtype, [&]<class T>(T) {
    return (x.has_vector_rows() ? prepare_elements<T, kVectorLanes<T>> : prepare_elements<T, 1>)(spec, device.sm_count);
  });
}

}  // namespace headrace::cuda

// Sums down the columns of [images, rows, width], of any terms: the frame of ColumnSums and GroupNormSums.
//
// A block takes a few vectors across and one chunk of the rows. Where one chunk is all of them, there is one launch.
// Otherwise each chunk's sums go to scratch, and a second launch of the same kind adds those.
#pragma once

#include "backends/cuda/elements.cuh"
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {

constexpr int kColumnThreads = 256;
// The most vectors across a block.
constexpr int kMostBlockColumns = 16;

struct RowStrides {
  int64_t image = 0, row = 0;

  static RowStrides of(const Layout& layout) { return {layout.strides[0], layout.strides[1]}; }
};

struct ColumnTiling {
  int64_t images, rows, width;
  int column_shift;  // A block is 1 << column_shift vectors across.
  unsigned spans, chunks;
  int64_t chunk_rows;

  __host__ __device__ int columns() const { return 1 << column_shift; }
  __host__ __device__ int rows_at_once() const { return kColumnThreads >> column_shift; }
  dim3 grid() const { return static_cast<unsigned>(images * chunks * spans); }
};

// `lanes` elements make a vector. One launch is chosen if that leaves no thread more than `most_rows_in_thread`.
ColumnTiling tile_columns(const Shape& shape, int lanes, int64_t most_rows_in_thread, int sm_count);

// Where a thread works.
template <int kLanes>
struct ColumnPlace {
  int64_t image, first_channel, channel;  // The block's first, and its own.
  int64_t row;
  unsigned chunk;
  int rows_left;  // From `row` to the chunk's end. Not positive for a thread outside the tensor.

  __device__ __forceinline__ explicit ColumnPlace(const ColumnTiling& tiling) {
    const unsigned strip = blockIdx.x / tiling.spans;
    image = strip / tiling.chunks;
    chunk = strip % tiling.chunks;
    first_channel = (int64_t{blockIdx.x % tiling.spans} << tiling.column_shift) * kLanes;
    channel = first_channel + (threadIdx.x & (tiling.columns() - 1)) * kLanes;
    row = chunk * tiling.chunk_rows + (threadIdx.x >> tiling.column_shift);
    rows_left = channel < tiling.width ? min((chunk + 1) * tiling.chunk_rows, tiling.rows) - row : 0;
  }

  template <class T>
  __device__ __forceinline__ T* within(T* tensor, const RowStrides& strides) const {
    return tensor + image * strides.image + row * strides.row + channel;
  }
};

// Where sums go. They are counted [images, planes], and then by channel.
struct SumsTarget {
  void* address;
  DType dtype, rounding;
  unsigned planes;
  int64_t image_stride, plane_stride, chunk_stride;

  __device__ __forceinline__ void store(unsigned plane, unsigned chunk, int64_t channel, float sum) const {
    const int64_t offset =
        plane / planes * image_stride + plane % planes * plane_stride + chunk * chunk_stride + channel;
    if (rounding == DType::kFloat16) sum = to_float(from_float<__half>(sum));
    if (rounding == DType::kBFloat16) sum = to_float(from_float<__nv_bfloat16>(sum));
    if (dtype == DType::kFloat32) static_cast<float*>(address)[offset] = sum;
    if (dtype == DType::kFloat16) static_cast<__half*>(address)[offset] = from_float<__half>(sum);
    if (dtype == DType::kBFloat16) static_cast<__nv_bfloat16*>(address)[offset] = from_float<__nv_bfloat16>(sum);
  }
};

// Terms has kLanes, kPlanes, kRowsInFlight and its Arguments, and for one thread:
//   Row load(rows)   the operands that many rows below the thread's first;
//   set_up()         called by the whole block while the first rows are on their way;
//   add(row, sums)
template <class Terms>
__global__ void __launch_bounds__(kColumnThreads, 2)
    sum_columns(ColumnTiling tiling, const __grid_constant__ typename Terms::Arguments arguments, SumsTarget target) {
  constexpr int kLanes = Terms::kLanes, kPlanes = Terms::kPlanes, kRows = Terms::kRowsInFlight;
  constexpr int kWarps = kColumnThreads / kWarpSize;
  const ColumnPlace<kLanes> place(tiling);
  Terms terms(arguments, tiling, place);
  typename Terms::Row rows[kRows] = {};
  const auto for_each_row = [&](int first, auto visit) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first + i * tiling.rows_at_once();
      if (row < place.rows_left) visit(rows[i], row);
    }
  };
  const auto load = [&](auto& to, int row) { to = terms.load(row); };
  begin_kernel();

  for_each_row(0, load);
  terms.set_up();
  float sums[kPlanes][kLanes] = {};
#pragma unroll 1
  for (int first = 0; first < place.rows_left;) {
    for_each_row(first, [&](const auto& row, int) { terms.add(row, sums); });
    first += kRows * tiling.rows_at_once();
    for_each_row(first, load);
  }

  __shared__ float of_warp[kWarps][kPlanes][kMostBlockColumns * kLanes];
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int distance = tiling.columns(); distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kPlanes * kLanes; ++i) {
      sums[i / kLanes][i % kLanes] += __shfl_xor_sync(kWholeWarp, sums[i / kLanes][i % kLanes], distance);
    }
  }
  if (lane < tiling.columns()) {
#pragma unroll
    for (int i = 0; i < kPlanes * kLanes; ++i) {
      of_warp[threadIdx.x / kWarpSize][i / kLanes][lane * kLanes + i % kLanes] = sums[i / kLanes][i % kLanes];
    }
  }
  __syncthreads();
  const int plane = threadIdx.x / (kMostBlockColumns * kLanes), channel = threadIdx.x % (kMostBlockColumns * kLanes);
  if (plane >= kPlanes || channel >= tiling.columns() * kLanes || place.first_channel + channel >= tiling.width) return;
  float total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total += of_warp[warp][plane][channel];
  target.store(place.image * kPlanes + plane, place.chunk, place.first_channel + channel, total);
}

// Adds float32 [planes of all images, chunks, width].
void launch_chunk_sums(const ColumnTiling& of_chunks, const float* chunks, const SumsTarget& target,
                       cudaStream_t stream);
ColumnTiling tile_chunk_sums(const ColumnTiling& tiling, int planes, int sm_count);

// `bind(launch)` gives the Arguments.
template <class Terms, class Bind>
std::unique_ptr<Kernel> prepare_column_sums(std::string_view name, const ColumnTiling& tiling, const SumsTarget& target,
                                            int sm_count, Bind bind) {
  const bool has_chunks = tiling.chunks > 1;
  const int64_t plane_elements = tiling.chunks * tiling.width;
  const ColumnTiling of_chunks = tile_chunk_sums(tiling, Terms::kPlanes, sm_count);
  const auto launch_all = [=](const Launch& launch) {
    SumsTarget result = target;
    result.address = launch.result;
    const SumsTarget scratch{launch.scratch, DType::kFloat32, DType::kFloat32, 1, plane_elements, 0, tiling.width};
    cudaStream_t stream = stream_of(launch.queue);
    launch_kernel(sum_columns<Terms>, tiling.grid(), kColumnThreads, 0, stream, tiling, bind(launch),
                  has_chunks ? scratch : result);
    if (has_chunks) launch_chunk_sums(of_chunks, static_cast<const float*>(launch.scratch), result, stream);
  };
  return make_kernel(name, launch_all, has_chunks ? of_chunks.images * plane_elements * sizeof(float) : 0);
}

}  // namespace headrace::cuda

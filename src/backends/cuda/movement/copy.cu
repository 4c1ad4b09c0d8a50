// Copies between any two layouts of any dtype. One read and one write of each element: memory-bound.
// Rows that are contiguous on both sides move in words of up to 16 bytes. Where the two sides are contiguous along
// different axes, tiles turn in shared memory so that both the reads and the writes are coalesced. Otherwise a thread
// gathers a whole vector of the result if it can, since finding a place costs more than moving an element.
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/kernel_factories.h"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

constexpr int kTileSide = 64;
constexpr int kTileRowsAtOnce = kItemThreads / kTileSide;
// On a thinner matrix most of a tile is empty, and the cache already merges the strided side's accesses.
constexpr int64_t kThinnestTransposed = 16;

struct Walk {
  IndexSpace space;
  AxisValues from_strides, to_strides;

  Walk(const Shape& shape, const Strides& from, const Strides& to)
      : space(shape), from_strides(AxisValues::from(from)), to_strides(AxisValues::from(to)) {}
};

template <class Word>
__global__ void __launch_bounds__(kItemThreads)
    copy_words(const __grid_constant__ Walk walk, const Word* from, Word* to) {
  begin_kernel();
  if (thread_number() >= walk.space.count()) return;
  const AxisValues place = walk.space.coordinates(thread_number());
  to[walk.space.offset(place, walk.to_strides)] = from[walk.space.offset(place, walk.from_strides)];
}

// Each thread writes one vector, of elements that lie `stride` apart in the source.
template <class Element>
__global__ void __launch_bounds__(kItemThreads)
    copy_gathered(const __grid_constant__ Walk walk, int64_t stride, const Element* from, uint4* to) {
  begin_kernel();
  if (thread_number() >= walk.space.count()) return;
  const AxisValues place = walk.space.coordinates(thread_number());
  from += walk.space.offset(place, walk.from_strides);
  Element elements[kVectorBytes / sizeof(Element)];
#pragma unroll
  for (size_t i = 0; i < kVectorBytes / sizeof(Element); ++i) elements[i] = from[i * stride];
  uint4 vector;
  memcpy(&vector, elements, sizeof vector);
  to[walk.space.offset(place, walk.to_strides)] = vector;
}

// The source is contiguous along rows and the destination along columns.
struct Matrix {
  int64_t rows, columns, from_column_stride, to_row_stride;
};

// `tiles` counts tiles on its two innermost axes: columns, then rows.
template <class Word>
__global__ void __launch_bounds__(kItemThreads)
    copy_transposed(const __grid_constant__ Walk tiles, Matrix matrix, const Word* from, Word* to) {
  // The padding puts a column's elements in different banks.
  __shared__ Word tile[kTileSide][kTileSide + (sizeof(Word) < 4 ? 4 / sizeof(Word) : 1)];
  const AxisValues place = tiles.space.coordinates(blockIdx.x);
  const int64_t columns = matrix.columns - place.values[0] * kTileSide;
  const int64_t rows = matrix.rows - place.values[1] * kTileSide;
  const int along = threadIdx.x % kTileSide;
  const int first = threadIdx.x / kTileSide;
  from += tiles.space.offset(place, tiles.from_strides) + along;
  to += tiles.space.offset(place, tiles.to_strides) + along;
  begin_kernel();

  Word held[kTileSide / kTileRowsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kTileSide / kTileRowsAtOnce; ++i) {
    const int column = first + i * kTileRowsAtOnce;
    if (column < columns && along < rows) held[i] = from[column * matrix.from_column_stride];
  }
#pragma unroll
  for (int i = 0; i < kTileSide / kTileRowsAtOnce; ++i) tile[first + i * kTileRowsAtOnce][along] = held[i];
  __syncthreads();
  for (int row = first; row < kTileSide && row < rows; row += kTileRowsAtOnce) {
    if (along < columns) to[row * matrix.to_row_stride] = tile[along][row];
  }
}

// The axis, other than the last, along which the source is contiguous, if tiles would pay.
std::optional<size_t> axis_to_transpose(const Layout& from, const Layout& to) {
  if (to.strides.back() != 1 || from.strides.back() <= 1 || to.shape.back() < kThinnestTransposed) return std::nullopt;
  for (size_t axis = 0; axis + 1 < from.rank(); ++axis) {
    if (from.strides[axis] == 1 && from.shape[axis] >= kThinnestTransposed) return axis;
  }
  return std::nullopt;
}

std::unique_ptr<Kernel> prepare_transposed(Layout from, Layout to, size_t row_axis) {
  const size_t rows = to.rank() - 2;
  const size_t columns = to.rank() - 1;
  for (auto* values : {&to.shape, &to.strides, &from.strides}) std::swap((*values)[row_axis], (*values)[rows]);
  const Matrix matrix{to.shape[rows], to.shape[columns], from.strides[columns], to.strides[rows]};
  for (const size_t axis : {rows, columns}) {
    to.shape[axis] = ceil_div(to.shape[axis], kTileSide);
    from.strides[axis] *= kTileSide;
    to.strides[axis] *= kTileSide;
  }
  const Walk tiles(to.shape, from.strides, to.strides);
  return dispatch_word(size_bytes(to.dtype), [&]<class Word>(Word) {
    // No element is as wide as a vector.
    using Element = std::conditional_t<sizeof(Word) == kVectorBytes, uint2, Word>;
    return make_kernel("copy_transposed", [=](const Launch& launch) {
      launch_kernel(copy_transposed<Element>, blocks_for(tiles.space.count(), 1), kItemThreads, 0,
                    stream_of(launch.queue), tiles, matrix, static_cast<const Element*>(launch.operands[0]),
                    static_cast<Element*>(launch.result));
    });
  });
}

std::unique_ptr<Kernel> prepare_gathered(Layout from, const Layout& to) {
  const int64_t stride = from.strides.back();
  from.strides.back() *= kVectorBytes / size_bytes(to.dtype);
  const Layout vectors = in_words(to, kVectorBytes);
  const Walk walk(vectors.shape, from.strides, vectors.strides);
  return dispatch_word(size_bytes(to.dtype), [&]<class Element>(Element) {
    return make_kernel("copy_gathered", [=](const Launch& launch) {
      launch_kernel(copy_gathered<Element>, blocks_for(walk.space.count()), kItemThreads, 0, stream_of(launch.queue),
                    walk, stride, static_cast<const Element*>(launch.operands[0]), static_cast<uint4*>(launch.result));
    });
  });
}

}  // namespace

std::unique_ptr<Kernel> prepare(const Copy& /*op*/, const KernelSpec& spec, const DeviceInfo& /*device*/) {
  const std::vector<Layout> merged = coalesce(std::array{spec.result, *spec.operands[0]});
  if (const auto axis = axis_to_transpose(merged[1], merged[0])) return prepare_transposed(merged[1], merged[0], *axis);
  if (word_bytes(merged[0]) == kVectorBytes && merged[1].strides.back() != 1)
    return prepare_gathered(merged[1], merged[0]);
  const int64_t bytes = std::min(word_bytes(merged[0]), word_bytes(merged[1]));
  const Layout to = in_words(merged[0], bytes);
  const Walk walk(to.shape, in_words(merged[1], bytes).strides, to.strides);
  return dispatch_word(bytes, [&]<class Word>(Word) {
    return make_kernel(bytes == kVectorBytes ? "copy_vectors" : "copy_strided", [=](const Launch& launch) {
      launch_kernel(copy_words<Word>, blocks_for(walk.space.count()), kItemThreads, 0, stream_of(launch.queue), walk,
                    static_cast<const Word*>(launch.operands[0]), static_cast<Word*>(launch.result));
    });
  });
}

}  // namespace headrace::cuda

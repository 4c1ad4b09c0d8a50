// What the tiled product kernels share: which tile a block takes, and what happens to its sums before and after the
// multiplications.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/products/activations.cuh"
#include "backends/cuda/products/late_results.cuh"
#include "backends/cuda/products/product.h"

namespace headrace::cuda {

struct Tile {
  int row_tile, column_tile;  // The latter counts within the part.
  int part, split;
  int first_step, end_step;
};

// Neighbouring indices go down a stripe of rows and then across, so that the blocks running at one time share their
// operands in L2. With an even number of row tiles, indices 2i and 2i + 1 differ only in their rows.
__device__ __forceinline__ Tile locate_tile(const Product& product, unsigned index) {
  constexpr unsigned kStripeTiles = 16;
  const Tiling& tiling = product.tiling;
  Tile tile{.end_step = tiling.steps};
  if (tiling.splits > 1) {
    tile.split = index / tiling.tiles();
    index -= tile.split * tiling.tiles();
    tile.first_step = tiling.first_step(tile.split);
    tile.end_step = tiling.first_step(tile.split + 1);
  }
  const unsigned first_row_tile = index / (kStripeTiles * tiling.column_tiles) * kStripeTiles;
  const unsigned stripe_tiles = min(kStripeTiles, tiling.row_tiles - first_row_tile);
  index -= first_row_tile * tiling.column_tiles;
  tile.row_tile = first_row_tile + index % stripe_tiles;
  tile.column_tile = index / stripe_tiles;
#pragma unroll 1
  while (tile.part + 1 < product.part_count && tile.column_tile >= product.parts[tile.part + 1].first_column_tile) {
    ++tile.part;
  }
  tile.column_tile -= product.parts[tile.part].first_column_tile;
  return tile;
}

// One thread's share of a warp's sums: kBlocks blocks of 16 rows, kBlockStride rows apart, by kColumns.
//
// The tensor cores give a thread two columns out of every eight. The kernels load each band of 32 weight rows so that
// place 8j + 2t + e holds row 8t + 2j + e; thread t of each four then has eight neighbouring columns, and reads and
// writes them as vectors with no trip through shared memory. Turned weights cannot be loaded so, and there the four
// threads trade their sums instead.
template <class T, int kBlocks, int kBlockStride, int kColumns, class Index, bool kTurned>
class TileSums {
  static constexpr int kRows = 2 * kBlocks;
  static constexpr int kBands = kColumns / kBandColumns;

 public:
  float values[kBlocks][kColumns / 2];

  // The warp's first row and first column; rows from `end_row` on are left alone.
  __device__ __forceinline__ TileSums(const Product& product, const Tile& tile, Index row, Index end_row, Index column)
      : product_(product),
        part_(product.parts[tile.part]),
        split_(tile.split),
        first_row_(row + threadIdx.x % kWarpSize / 4),
        end_row_(end_row),
        first_column_(column + threadIdx.x % 4 * kThreadColumns),
        end_column_(product.gates_in_tile() ? part_.columns / 2 : part_.columns) {}

  // Starts from bias + shift + residual, whose loads then overlap those of the first operands.
  __device__ __forceinline__ void start() {
    clear();
    if (product_.partials) return;
    if (!kTurned && part_.bias) start_from_bias();
    if (!kTurned && product_.shift) {
      add_rows(static_cast<const T*>(product_.shift), {.image = product_.shift_stride});
    }
    if (product_.residual) {
      add_rows(static_cast<const T*>(product_.residual) + part_.residual_offset, product_.residual_strides);
    }
  }

  __device__ __forceinline__ void store() {
    if (product_.partials) {
      float* partials = product_.partials + part_.first_partial_column;
      const auto partial_row = [&](Index row) {
        return partials + (split_ * product_.rows + row) * product_.partial_columns;
      };
      if constexpr (kTurned) {
        store_pairs(partial_row);
      } else {
        store_rows<kBands>(partial_row);
      }
      return;
    }
    const auto result_row = [&](Index row) {
      return static_cast<T*>(product_.result) + part_.result_offset +
             product_.result_strides.offset(product_.pixel(row));
    };
    if constexpr (kTurned) {
      store_traded(result_row);
    } else if (kBands % 2 == 0 && product_.gated) {
      gate();
      store_rows<kBands / 2>(result_row);
    } else {
      activate_from<0>();
      store_rows<kBands>(result_row);
    }
  }

  // In place of start() and store(), for a product of two matrices with no addend and no partial sums.
  __device__ __forceinline__ void start_late() {
    if (part_.bias) {
      start_from_bias();
    } else {
      clear();
    }
  }

  __device__ __forceinline__ void hand_over(LateResults<T, kBands>& late) {
    late.begin(
        static_cast<T*>(product_.result) + part_.result_offset + first_row_ * product_.result_strides.x + first_column_,
        static_cast<int>(end_row_ - first_row_), static_cast<int>(end_column_ - first_column_));
    for_each_vector<kBands>([&](int row, int band) {
      float sums[kThreadColumns];
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) sums[i] = at(row, band, i);
      late.at(row, band) = Vector<T>::pack(sums);
    });
  }

  // In place of start() and store(), for a product that scales its sums. Such a product is of two matrices.
  template <bool kFp8>
  __device__ __forceinline__ void start_scaled() {
    clear();
    if (!kFp8 && part_.bias) start_from_bias();
    if (!product_.residual) return;
    // A thread's vectors in two neighbouring bands share a line of the cache with those of its three neighbours.
    const int first_band = threadIdx.x % 4 * 2;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const T* address = matrix_row(product_.residual, product_.residual_strides, row) + column_to_load(first_band);
      if (first_band < kBands) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
    }
  }

  template <bool kFp8>
  __device__ __forceinline__ void store_scaled() {
    if constexpr (kFp8) leave_units();
    if (kBands % 2 == 0 && product_.gated) {
      gate();
      scale_and_store<kBands / 2>();
    } else {
      activate_from<0>();
      scale_and_store<kBands>();
    }
  }

 private:
  __device__ __forceinline__ float& at(int row, int band, int column) {
    return values[row / 2][16 * band + 4 * (column / 2) + 2 * (row % 2) + column % 2];
  }

  __device__ __forceinline__ Index row_index(int row) const {
    return first_row_ + row / 2 * kBlockStride + row % 2 * 8;
  }

  // Loads past the edge repeat the last vector: with no branch between them, many are in flight at once.
  __device__ __forceinline__ Index column_to_load(int band) const {
    return min(first_column_ + band * kBandColumns, end_column_ - kThreadColumns);
  }

  template <int kBandCount, class Visitor>
  __device__ __forceinline__ static void for_each_vector(Visitor visitor) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int band = 0; band < kBandCount; ++band) visitor(row, band);
    }
  }

  // Of four threads, the word j of thread t becomes the word t of thread j.
  __device__ __forceinline__ static void trade(uint32_t (&words)[4]) {
#pragma unroll
    for (int distance = 1; distance <= 2; ++distance) {
      const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
      for (int low = 0; low < 4; ++low) {
        if ((low & distance) != 0) continue;
        const uint32_t traded = __shfl_xor_sync(kWholeWarp, upper ? words[low] : words[low + distance], distance);
        words[low] = upper ? traded : words[low];
        words[low + distance] = upper ? words[low + distance] : traded;
      }
    }
  }

  // The row of the weight that a band's first sum comes from.
  __device__ __forceinline__ Index weight_row(int band) const {
    const bool is_gate = band >= kBands / 2 && product_.gated;
    return is_gate ? end_column_ + column_to_load(band - kBands / 2) : column_to_load(band);
  }

  __device__ __forceinline__ const T* matrix_row(const void* base, const PixelStrides& strides, int row) const {
    return static_cast<const T*>(base) + min(row_index(row), end_row_ - 1) * strides.x;
  }

  __device__ __forceinline__ void clear() {
    for_each_vector<kBands>([&](int row, int band) {
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) at(row, band, i) = 0;
    });
  }

  __device__ __forceinline__ void start_from_bias() {
    with_columns<kBands>(
        static_cast<const T*>(part_.bias), [&](int band) { return weight_row(band); },
        [](float& sum, int, float bias) { sum = bias; });
  }

  __device__ __forceinline__ void add_rows(const T* base, const PixelStrides& strides) {
    const T* rows[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      rows[row] = base + strides.offset(product_.pixel(min(row_index(row), end_row_ - 1)));
    for_each_vector<kBands>([&](int row, int band) {
      float addend[kThreadColumns];
      if constexpr (kTurned) {
        auto vector = Vector<T>::load(rows[row] + column_to_load(band));
        trade(vector.words);
        vector.unpack(addend);
      } else {
        load_run(rows[row] + column_to_load(band), addend);
      }
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) at(row, band, i) += addend[i];
    });
  }

  template <int kFirstBand>
  __device__ __forceinline__ void activate_from() {
    with_activation<T, (kFirstBand > 0)>(product_.activation, [&](auto function) {
      for_each_vector<kBands - kFirstBand>([&](int row, int band) {
#pragma unroll
        for (int i = 0; i < kThreadColumns; ++i)
          at(row, kFirstBand + band, i) = function(at(row, kFirstBand + band, i));
      });
    });
  }

  __device__ __forceinline__ void gate() {
    activate_from<kBands / 2>();
    for_each_vector<kBands / 2>([&](int row, int band) {
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) at(row, band, i) *= at(row, band + kBands / 2, i);
    });
  }

  // From sums of fp8 operands to the product's own, with the bias.
  __device__ __forceinline__ void leave_units() {
    const auto* units = static_cast<const __nv_bfloat16*>(product_.units);
    float row_units[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) row_units[row] = to_float(units[min(row_index(row), end_row_ - 1)]);
    const auto weight_rows = [&](int band) { return weight_row(band); };
    with_columns<kBands>(units + part_.first_unit, weight_rows,
                         [&](float& sum, int row, float unit) { sum = sum * row_units[row] * unit; });
    if (!part_.bias) return;
    with_columns<kBands>(static_cast<const T*>(part_.bias), weight_rows,
                         [](float& sum, int, float bias) { sum += bias; });
  }

  // Calls `combine` on each sum, its row, and its column's element of `numbers`.
  template <int kBandCount, class Element, class Place, class Combine>
  __device__ __forceinline__ void with_columns(const Element* numbers, Place place, Combine combine) {
#pragma unroll
    for (int band = 0; band < kBandCount; ++band) {
      float columns[kThreadColumns];
      load_run(numbers + place(band), columns);
#pragma unroll
      for (int i = 0; i < kRows * kThreadColumns; ++i) {
        combine(at(i / kThreadColumns, band, i % kThreadColumns), i / kThreadColumns, columns[i % kThreadColumns]);
      }
    }
  }

  template <int kBandCount>
  __device__ __forceinline__ void scale_and_store() {
    if (product_.scale) {
      with_columns<kBandCount>(
          static_cast<const T*>(product_.scale), [&](int band) { return column_to_load(band); },
          [](float& sum, int, float scale) { sum *= scale; });
    }
    if (product_.residual) {
      for_each_vector<kBandCount>([&](int row, int band) {
        float addend[kThreadColumns];
        load_run(matrix_row(product_.residual, product_.residual_strides, row) + column_to_load(band), addend);
#pragma unroll
        for (int i = 0; i < kThreadColumns; ++i) at(row, band, i) += addend[i];
      });
    }
    store_rows<kBandCount>([&](Index row) {
      return static_cast<T*>(product_.result) + part_.result_offset + row * product_.result_strides.x;
    });
  }

  template <int kBandCount, class RowAddress>
  __device__ __forceinline__ void store_rows(RowAddress row_address) {
    constexpr int kLanes = kVectorBytes / sizeof(*row_address(0));
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row_index(row) >= end_row_) continue;
      auto* address = row_address(row_index(row)) + first_column_;
#pragma unroll
      for (int column = 0; column < kBandCount * kThreadColumns; column += kLanes) {
        const int band = column / kThreadColumns;
        float vector[kLanes];
#pragma unroll
        for (int i = 0; i < kLanes; ++i) vector[i] = at(row, band, column % kThreadColumns + i);
        if (first_column_ + band * kBandColumns < end_column_) {
          store_floats(address + band * kBandColumns + column % kThreadColumns, vector);
        }
      }
    }
  }

  template <class RowAddress>
  __device__ __forceinline__ void store_traded(RowAddress row_address) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      T* const address = row_address(row_index(row)) + first_column_;
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        Vector<T> vector;
#pragma unroll
        for (int i = 0; i < kThreadColumns; i += 2)
          vector.words[i / 2] = pack_pair<T>(at(row, band, i), at(row, band, i + 1));
        trade(vector.words);
        if (row_index(row) < end_row_ && first_column_ + band * kBandColumns < end_column_) {
          vector.store(address + band * kBandColumns);
        }
      }
    }
  }

  // Float32 sums need no trade: the pairs of four threads fill a sector.
  template <class RowAddress>
  __device__ __forceinline__ void store_pairs(RowAddress row_address) {
    const Index first = first_column_ - threadIdx.x % 4 * (kThreadColumns - 2);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row_index(row) >= end_row_) continue;
      float* const address = row_address(row_index(row)) + first;
#pragma unroll
      for (int column = 0; column < kColumns; column += kThreadColumns) {
        const int band = column / kBandColumns, i = column % kBandColumns / 4;
        if (first + column < end_column_)
          Vector<float, 2>{at(row, band, i), at(row, band, i + 1)}.store(address + column);
      }
    }
  }

  const Product& product_;
  const Part& part_;
  int split_;
  Index first_row_, end_row_, first_column_, end_column_;
};

}  // namespace headrace::cuda

// A Product on Hopper: persistent blocks in which one thread starts tensor copies and two warpgroups run wgmma.
//
// Fuses bias, shift, and the residual or an activation with its gate (tile.cuh). Operands are 16-bit or TF32 and sums
// float32. The copy engine gathers a convolution's windows and supplies its padding. A 128x160 tile loads 58 bytes a
// clock at the tensor cores' full rate, near what an SM can take from L2, so smaller tiles are bound by their loads.
#include <algorithm>
#include <cstdlib>
#include <limits>

#include "backends/cuda/products/hopper_products.cuh"
#include "backends/cuda/products/multiply.h"
#include "backends/cuda/products/tile.cuh"
#include "backends/cuda/tensor_map.h"

namespace headrace::cuda {
namespace {

constexpr int kStepBytes = TileShape{}.step_bytes;
constexpr int kWgmmaRows = 64;
constexpr int kWgmmaDepthBytes = 32;

// A step of turned weights is panels that divide the tile's columns, with a row for each depth.
constexpr int panel_columns(int tile_columns) { return tile_columns % 64 == 0 ? 64 : 32; }

struct Operands {
  CUtensorMap x;
  CUtensorMap weights[kMaxParts];
  bool has_windows;  // Otherwise x is a plain matrix.
  bool paired;
};

template <class T, int kColumns, bool kAlternates, bool kTurned>
struct Multiplier {
  static constexpr int kStepDepth = kStepBytes / sizeof(T);
  static constexpr int kRowsBytes = kTileRows * kStepBytes;
  static constexpr int kColumnsBytes = kColumns * kStepBytes;
  static constexpr int kPanelColumns = panel_columns(kColumns);
  static constexpr int kColumnsRowBytes = kTurned ? kPanelColumns * sizeof(T) : kStepBytes;
  static constexpr int kGroupsPerTile = kAlternates ? 1 : kConsumerGroups;
  static constexpr int kGroupRows = kTileRows / kGroupsPerTile;
  static constexpr int kBlocks = kGroupRows / kWgmmaRows;
  using Ring = StageRing<kRowsBytes + kColumnsBytes>;
  using Sums = TileSums<T, kBlocks, kWgmmaRows, kColumns, uint32_t, kTurned>;

  const Product& product;
  const Operands& operands;
  Ring ring;

  __device__ __forceinline__ unsigned tile_count() const { return product.tiling.tiles() * product.tiling.splits; }

  __device__ __forceinline__ int first_column(const Tile& tile) const {
    return tile.column_tile * (product.gates_in_tile() ? kColumns / 2 : kColumns);
  }

  // Of a pair of blocks, each loads every second step for both.
  __device__ __forceinline__ void load_weights(const Tile& tile, int step, int depth) const {
    const auto load = [&]<int kRank>(int offset, const int(&at)[kRank]) {
      const uint32_t to = ring.address() + kRowsBytes + offset;
      if (!operands.paired) {
        load_box(to, operands.weights[tile.part], ring.filled(), at);
      } else if ((step ^ blockIdx.x) % 2 == 0) {
        load_box<2>(to, operands.weights[tile.part], ring.filled(), at);
      }
    };
    if constexpr (kTurned) {
#pragma unroll
      for (int column = 0; column < kColumns; column += kPanelColumns) {
        load(column * kStepBytes, {first_column(tile) + column, depth});
      }
    } else {
      const int band = first_column(tile) / kBandColumns;
      load(0, {depth, 0, 0, 0, band});
      if (!product.gates_in_tile()) return;
      load(kColumnsBytes / 2, {depth, 0, 0, 0, band + static_cast<int>(product.parts[0].columns) / (2 * kBandColumns)});
    }
  }

  __device__ __forceinline__ void load_tile(const Tile& tile, int channels, int steps_per_tap) {
    const Part& part = product.parts[tile.part];
    const int row = tile.row_tile * kTileRows;
    const Pixel pixel = product.pixel<uint32_t>(row);
    const int x = product.width.start(pixel.x), y = product.height.start(pixel.y), image = pixel.image;
    const int taps_x = product.width.taps, taps_y = product.height.taps;
    int channel = 0, tap_x = 0, tap_y = 0, tap_frame = 0;
    if (tile.first_step > 0) {
      channel = tile.first_step % steps_per_tap * kStepDepth;
      tap_x = tile.first_step / steps_per_tap % taps_x;
      tap_y = tile.first_step / steps_per_tap / taps_x % taps_y;
      tap_frame = tile.first_step / steps_per_tap / taps_x / taps_y;
    }
#pragma unroll 1
    for (int step = tile.first_step; step < tile.end_step; ++step, ring.advance()) {
      ring.wait_until_free();
      ring.filled().arrive_expecting(kRowsBytes + kColumnsBytes);
      if (operands.has_windows) {
        load_windows(ring.address(), operands.x, ring.filled(), {channel, x, y, image + tap_frame},
                     tap_x * product.width.dilation + part.first_tap_x,
                     tap_y * product.height.dilation + part.first_tap_y);
      } else {
        load_box(ring.address(), operands.x, ring.filled(), {channel, row});
      }
      // A tap's last step may run on into the next tap's weights, which meet the zeros that pad x.
      load_weights(tile, step, ((tap_frame * taps_y + tap_y) * taps_x + tap_x) * channels + channel);
      channel += kStepDepth;
      if (channel < channels) continue;
      channel = 0;
      if (++tap_x < taps_x) continue;
      tap_x = 0;
      if (++tap_y < taps_y) continue;
      tap_y = 0;
      ++tap_frame;
    }
  }

  __device__ __forceinline__ void produce() {
    const int channels = product.channels;
    const int steps_per_tap = (channels + kStepDepth - 1) / kStepDepth;
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < tile_count(); index += gridDim.x) {
      const Tile tile = locate_tile(product, index);
      if (index == blockIdx.x) {
        prefetch_tensor_map(operands.x);
        prefetch_tensor_map(operands.weights[tile.part]);
        wait_for_previous_kernel();
      }
      load_tile(tile, channels, steps_per_tap);
    }
    // The other block's warps still arrive at this one's barriers.
    for (int stage = 0; operands.paired && stage < Ring::kStages; ++stage, ring.advance()) ring.wait_until_free();
  }

  __device__ __forceinline__ void release(Barrier freed) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    if (!operands.paired) {
      if (lane == 0) freed.arrive();
    } else if (lane < 2) {
      freed.arrive_in_block(lane);
    }
  }

  // Returns the barrier of the last stage, which wgmma is still reading.
  __device__ __forceinline__ Barrier multiply_tile(Sums& sums, int steps, int group_row) {
    Barrier previous{};
    // A path around the loop would make the compiler move the sums while wgmma runs, and so wait after each one.
    int step = 0;
#pragma unroll 1
    do {
      const MatrixDescriptor rows = describe_matrix<kStepBytes>(ring.address() + group_row * kStepBytes);
      const MatrixDescriptor columns = describe_matrix<kColumnsRowBytes>(
          ring.address() + kRowsBytes, kTurned ? kPanelColumns * kStepBytes : kVectorBytes);
      ring.wait_until_filled();
      begin_wgmma();
#pragma unroll
      for (int offset = 0; offset < kStepBytes; offset += kWgmmaDepthBytes) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          const MatrixDescriptor a = rows + (block * kWgmmaRows * kStepBytes + offset);
          if constexpr (kTurned) {
            wgmma<T, Major::kOuter>(sums.values[block], a, columns + offset * kPanelColumns);
          } else {
            wgmma<T>(sums.values[block], a, columns + offset);
          }
        }
      }
      commit_wgmma();
      wait_for_wgmma<1>();
      if (step > 0) release(previous);
      previous = ring.freed();
      ring.advance();
    } while (++step < steps);
    return previous;
  }

  __device__ __forceinline__ void consume(int group) {
    constexpr int kTurnThreads = kConsumerGroups * kWarpgroupThreads;
    const int group_row = kAlternates ? 0 : group * kGroupRows;
    const int warp_row = group_row + threadIdx.x / kWarpSize % kWarpgroupWarps * 16;
    int turn = 0;
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < tile_count(); index += gridDim.x, turn ^= 1) {
      const Tile tile = locate_tile(product, index);
      if (kAlternates && turn != group) {
        ring.skip(tile.end_step - tile.first_step);
        continue;
      }
      Sums sums(product, tile, tile.row_tile * kTileRows + warp_row, product.rows, first_column(tile));
      wait_for_previous_kernel();
      sums.start();
      pin(sums);
      // Barrier 1 + g opens when it is group g's turn at the tensor cores.
      if (kAlternates && index != blockIdx.x) sync_named_barrier(1 + group, kTurnThreads);
      const Barrier last = multiply_tile(sums, tile.end_step - tile.first_step, group_row);
      if (kAlternates && index + gridDim.x < tile_count()) arrive_at_named_barrier(2 - group, kTurnThreads);
      wait_for_wgmma<0>();
      pin(sums);
      release(last);
      sums.store();
    }
  }

  __device__ __forceinline__ static void pin(Sums& sums) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) pin_registers(sums.values[block]);
  }
};

template <class Block>
__global__ void __launch_bounds__(kSpecialisedThreads, 1)
    multiply_sm90(const __grid_constant__ Product product, const __grid_constant__ Operands operands) {
  extern __shared__ char shared[];
  Block block{product, operands, typename Block::Ring(shared)};
  if (threadIdx.x == 0) block.ring.init(Block::kGroupsPerTile * kWarpgroupWarps * (operands.paired ? 2 : 1));
  __syncthreads();
  if (operands.paired) sync_cluster();
  allow_next_kernel();
  const int group = warpgroup_index();
  if (group == 0) {
    shrink_registers_to<kProducerRegisters>();
    if (threadIdx.x < kWarpSize && elect_one_lane()) block.produce();
  } else {
    grow_registers_to<kConsumerRegisters>();
    block.consume(group - 1);
  }
}

WindowCorners corners(const WindowAxis& axis) {
  return {static_cast<int>(axis.start(0)), static_cast<int>(axis.start(axis.output - 1) - (axis.input - 1))};
}

// The distance between successive rows of x, if it has no windows and that distance is always the same.
std::optional<int64_t> matrix_stride(const Product& product) {
  if (product.frame_taps > 1 || !product.height.is_pointwise() || !product.width.is_pointwise()) return std::nullopt;
  const PixelStrides& strides = product.x_strides;
  const auto flat = reshape_strides({product.images, product.height.input, product.width.input},
                                    {strides.image, strides.y, strides.x}, {product.rows});
  return flat ? std::optional(flat->front()) : std::nullopt;
}

Operands map_operands(const Product& product, const TileShape& shape, bool paired) {
  constexpr Rounding kRounding = Rounding::kFloat32ToTf32;
  const int step_depth = kStepBytes / size_bytes(product.dtype);
  const TensorMapAxis channels{product.channels, 1, step_depth};
  const std::optional<int64_t> row_stride = matrix_stride(product);
  Operands operands{.has_windows = !row_stride, .paired = paired};
  if (row_stride) {
    operands.x = make_tensor_map(product.dtype, product.x, {channels, {product.rows, *row_stride, kTileRows}},
                                 kStepBytes, kRounding);
  } else {
    const auto sliding = [](const WindowAxis& axis, int64_t stride) {
      return TensorMapAxis{.size = axis.input, .stride = stride, .step = static_cast<int>(axis.stride)};
    };
    operands.x = make_window_map(product.dtype, product.x,
                                 {channels,
                                  sliding(product.width, product.x_strides.x),
                                  sliding(product.height, product.x_strides.y),
                                  {product.images + product.frame_taps - 1, product.x_strides.image}},
                                 {corners(product.width), corners(product.height)}, kTileRows, kRounding);
  }
  const int box_bands = shape.columns / kBandColumns / (product.gates_in_tile() ? 2 : 1);
  for (int index = 0; index < product.part_count; ++index) {
    const Part& part = product.parts[index];
    const int64_t stride = part.weight_stride;
    if (product.turned_weights) {
      const int columns = panel_columns(shape.columns);
      operands.weights[index] = make_tensor_map(product.dtype, part.weight,
                                                {{part.columns, 1, columns}, {product.depth(), stride, step_depth}},
                                                columns * static_cast<int>(size_bytes(product.dtype)));
      continue;
    }
    // The three middle axes put each band's rows in the order that TileSums asks for.
    operands.weights[index] =
        make_tensor_map(product.dtype, part.weight,
                        {{product.depth(), 1, step_depth},
                         {2, stride, 2},
                         {4, 8 * stride, 4},
                         {4, 2 * stride, 4},
                         {ceil_div(part.columns, kBandColumns), kBandColumns * stride, box_bands}},
                        kStepBytes, kRounding);
  }
  return operands;
}

struct Entry {
  void (*kernel)(Product, Operands);
  int shared_bytes;
};

template <class T, bool kTurned, size_t kIndex = 0>
Entry find_entry(const TileShape& shape) {
  constexpr TileShape kShape = kSm90Tiles[kIndex];
  if constexpr (kIndex + 1 < kSm90Tiles.size()) {
    if (shape != kShape) return find_entry<T, kTurned, kIndex + 1>(shape);
  }
  using Block = Multiplier<T, kShape.columns, kShape.alternates, kTurned>;
  return {multiply_sm90<Block>, Block::Ring::kSharedBytes};
}

}  // namespace

bool fits_sm90(const Product& product) {
  // Coordinates are 32-bit, with room for a last tile. A window map has 8 bits for each corner and each tap's offset.
  constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max() / 2;
  const auto fits_window_map = [](const WindowAxis& axis) {
    return axis.stride <= 8 && axis.pad_before >= 0 && axis.pad_before < 128 && axis.taps * axis.dilation < 128 &&
           std::abs(axis.start(axis.output - 1) - axis.input) < 127 && axis.input <= kMaxExtent;
  };
  const auto parts = std::span(product.parts, product.part_count);
  return !product.is_exact() && product.slices == 1 && product.rows <= kMaxExtent && product.depth() <= kMaxExtent &&
         fits_window_map(product.height) && fits_window_map(product.width) &&
         std::all_of(parts.begin(), parts.end(), [](const Part& part) { return part.columns <= kMaxExtent; });
}

void launch_multiply_sm90(const Product& product, const TileShape& shape, bool paired, int sm_count,
                          cudaStream_t stream) {
  const Entry entry = product.turned_weights
                          ? dispatch_half(product.dtype, [&]<class T>(T) { return find_entry<T, true>(shape); })
                          : dispatch_float(product.dtype, [&]<class T>(T) { return find_entry<T, false>(shape); });
  const int cluster = paired ? 2 : 1;
  const int blocks = std::min(product.tiling.tiles() * product.tiling.splits, sm_count / cluster * cluster);
  launch_clusters(entry.kernel, blocks, cluster, kSpecialisedThreads, entry.shared_bytes, stream, product,
                  map_operands(product, shape, paired));
}

}  // namespace headrace::cuda

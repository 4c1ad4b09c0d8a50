// A Product on Hopper: persistent blocks in which one thread starts tensor copies and two warpgroups run wgmma.
//
// Fuses bias, shift, and the residual or an activation with its gate (tile.cuh). Operands are 16-bit, TF32 or fp8 and
// sums float32. The copy engine gathers a convolution's windows and supplies its padding. A 128x160 tile loads 58 bytes
// a clock at the tensor cores' full rate, near what an SM can take from L2, so smaller tiles are bound by their loads.
#pragma once

#include <algorithm>

#include "backends/cuda/fp8/wgmma.cuh"
#include "backends/cuda/products/hopper_products.cuh"
#include "backends/cuda/products/operand_maps.h"
#include "backends/cuda/products/tile.cuh"

namespace headrace::cuda::sm90 {

constexpr int kWgmmaRows = 64;
constexpr int kWgmmaDepthBytes = 32;
constexpr int kCacheLineBytes = 128;

enum class Form : uint8_t { kUsual, kTurned, kScaled, kFp8, kLate };

template <class T, int kColumns, bool kAlternates, Form kForm>
struct Multiplier {
  static constexpr bool kTurned = kForm == Form::kTurned;
  static constexpr bool kFp8 = kForm == Form::kFp8;
  static constexpr bool kScales = kForm == Form::kScaled || kFp8;
  static constexpr bool kIsLate = kForm == Form::kLate;
  using Element = std::conditional_t<kFp8, Fp8, T>;
  static constexpr int kStepDepth = kStepBytes / sizeof(Element);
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

  // A model's weights are not in the cache when their turn comes, and this thread is a few steps ahead of the others.
  __device__ __forceinline__ void prefetch_bias(const Tile& tile) const {
    const Part& part = product.parts[tile.part];
    if (part.bias == nullptr) return;
    const bool gates = product.gates_in_tile();
    const int columns = static_cast<int>(part.columns) / (gates ? 2 : 1);
#pragma unroll 1
    for (int offset = 0; offset < kColumns; offset += kCacheLineBytes / sizeof(T)) {
      const bool is_gate = gates && offset >= kColumns / 2;
      const int column = min(first_column(tile) + offset - (is_gate ? kColumns / 2 : 0), columns - 1);
      const T* address = static_cast<const T*>(part.bias) + (is_gate ? columns : 0) + column;
      asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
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
      } else if constexpr (kIsLate) {
        prefetch_bias(tile);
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

  // Returns the barrier of the last stage, which wgmma is still reading. `meanwhile` is called during each step.
  __device__ __forceinline__ Barrier multiply_tile(Sums& sums, int steps, int group_row, auto meanwhile) {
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
            wgmma<Element>(sums.values[block], a, columns + offset);
          }
        }
      }
      commit_wgmma();
      wait_for_wgmma<1>();
      if (step > 0) release(previous);
      previous = ring.freed();
      ring.advance();
      meanwhile(step);
    } while (++step < steps);
    return previous;
  }

  __device__ __forceinline__ void consume(int group) {
    constexpr int kTurnThreads = kConsumerGroups * kWarpgroupThreads;
    const int group_row = kAlternates ? 0 : group * kGroupRows;
    const int warp_row = group_row + threadIdx.x / kWarpSize % kWarpgroupWarps * 16;
    int turn = 0;
    LateResults<T, kColumns / kBandColumns> late(product);
    Tile next = locate_tile(product, blockIdx.x);
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < tile_count(); index += gridDim.x, turn ^= 1) {
      const Tile tile = kIsLate ? next : locate_tile(product, index);
      if (kAlternates && turn != group) {
        ring.skip(tile.end_step - tile.first_step);
        continue;
      }
      Sums sums(product, tile, tile.row_tile * kTileRows + warp_row, product.rows, first_column(tile));
      wait_for_previous_kernel();
      if constexpr (kScales) {
        sums.template start_scaled<kFp8>();
      } else if constexpr (kIsLate) {
        sums.start_late();
      } else {
        sums.start();
      }
      pin(sums);
      // Barrier 1 + g opens when it is group g's turn at the tensor cores.
      if (kAlternates && index != blockIdx.x) sync_named_barrier(1 + group, kTurnThreads);
      const Barrier last = multiply_tile(sums, tile.end_step - tile.first_step, group_row, [&](int step) {
        if constexpr (kIsLate) {
          if (index != blockIdx.x && step < kLateSteps) late.store_piece(step);
        }
      });
      if (kAlternates && index + gridDim.x < tile_count()) arrive_at_named_barrier(2 - group, kTurnThreads);
      // Its divisions take as long as the last step.
      if (kIsLate && index + gridDim.x < tile_count()) next = locate_tile(product, index + gridDim.x);
      wait_for_wgmma<0>();
      pin(sums);
      release(last);
      if constexpr (kScales) {
        sums.template store_scaled<kFp8>();
      } else if constexpr (kIsLate) {
        sums.hand_over(late);
      } else {
        sums.store();
      }
    }
    if constexpr (kIsLate) late.store_all();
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

template <class T, Form kForm, size_t kIndex = 0>
void launch(const Product& product, const TileShape& shape, bool paired, int sm_count, cudaStream_t stream) {
  constexpr TileShape kShape = kSm90Tiles[kIndex];
  using Block = Multiplier<T, kShape.columns, kShape.alternates, kForm>;
  if constexpr (Block::kIsLate ? kShape == kLateTile : !Block::kScales || kShape.can_scale()) {
    if (shape == kShape) {
      const int cluster = paired ? 2 : 1;
      const int blocks = std::min(product.tiling.tiles() * product.tiling.splits, sm_count / cluster * cluster);
      return launch_clusters(multiply_sm90<Block>, blocks, cluster, kSpecialisedThreads, Block::Ring::kSharedBytes,
                             stream, product, map_operands(product, shape, paired));
    }
  }
  if constexpr (kIndex + 1 < kSm90Tiles.size()) {
    launch<T, kForm, kIndex + 1>(product, shape, paired, sm_count, stream);
  } else {
    throw InternalError("A Hopper product was asked for with a tile that it does not have.");
  }
}

}  // namespace headrace::cuda::sm90

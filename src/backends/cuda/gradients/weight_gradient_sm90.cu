// A weight gradient on Hopper: persistent blocks in which one thread starts tensor copies and two warpgroups run wgmma.
//
// Operands are 16-bit and are read as they lie, with the depth outermost; sums are float32. A 3x3 convolution loads
// each patch of x once for all nine taps, 25 bytes a clock, so it is bound by the tensor cores, or at under about 500
// pixels by writing its result. With one tap, all but the widest tile are bound by their loads from L2.
#include <algorithm>

#include "backends/cuda/gradients/weight_tile.cuh"
#include "backends/cuda/products/hopper_products.cuh"
#include "backends/cuda/tensor_map.h"

namespace headrace::cuda {
namespace {

constexpr int kStepPixels = kPatchSide * kPatchSide;
constexpr int kPanelBytes = kStepPixels * kPanelRowBytes;
constexpr int kWgmmaPixels = 16;
constexpr int kWgmmasInStep = kStepPixels / kWgmmaPixels;
constexpr int kHaloSide = kPatchSide + kWindowSide - 1;

struct Maps {
  CUtensorMap x, dy;
};

__device__ __forceinline__ int warp_in_group() { return threadIdx.x / kWarpSize % kWarpgroupWarps; }

// The loads, the products and the stores of a tile with one tap.
template <class T, WeightTile kTile>
struct PointwiseTile {
  static constexpr bool kAlternates = kTile.alternates;
  static constexpr int kOutPanels = kTile.outs / kPanelChannels, kInPanels = kTile.ins / kPanelChannels;
  static constexpr int kBlocks = kAlternates ? kOutPanels : kOutPanels / kConsumerGroups;
  static constexpr int kStageBytes = (kOutPanels + kInPanels) * kPanelBytes;
  using Writer = StripWriter<T, kPanelChannels, 1>;

  float sums[kBlocks][kTile.ins / 2] = {};

  // Panels outside the result are not loaded: what is there instead only reaches sums that are not stored.
  template <class Ring>
  __device__ __forceinline__ static void load(const WeightProblem& problem, const Maps& maps, const WeightJob& job,
                                              Ring& ring) {
    const int out_panels = ceil_div(job.rows(problem), kPanelChannels);
    const int in_panels = ceil_div(job.columns(problem), kPanelChannels);
    const int first_out = job.first_out, first_in = job.first_in;
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, ring.advance()) {
      const int pixel = (job.first_step + step) * kStepPixels;
      ring.wait_until_free();
      ring.filled().arrive_expecting((out_panels + in_panels) * kPanelBytes);
#pragma unroll
      for (int i = 0; i < kOutPanels; ++i) {
        if (i >= out_panels) break;
        load_box(ring.address() + i * kPanelBytes, maps.dy, ring.filled(), {first_out + i * kPanelChannels, pixel});
      }
#pragma unroll
      for (int i = 0; i < kInPanels; ++i) {
        if (i >= in_panels) break;
        load_box(ring.address() + (kOutPanels + i) * kPanelBytes, maps.x, ring.filled(),
                 {first_in + i * kPanelChannels, pixel});
      }
    }
  }

  // On return, the products of the step before have finished.
  __device__ __forceinline__ void multiply(uint32_t stage, int group) {
    const auto outs = describe_matrix<kPanelRowBytes>(stage + (kAlternates ? 0 : group * kBlocks * kPanelBytes));
    const auto ins = describe_matrix<kPanelRowBytes>(stage + kOutPanels * kPanelBytes, kPanelBytes);
    begin_wgmma();
#pragma unroll
    for (int offset = 0; offset < kPanelBytes; offset += kWgmmaPixels * kPanelRowBytes) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        wgmma<T, Major::kOuter, Major::kOuter>(sums[block], outs + (block * kPanelBytes + offset), ins + offset);
      }
    }
    commit_wgmma();
    wait_for_wgmma<1>();
  }

  __device__ __forceinline__ void store(const Writer& writer, int group) const {
    const int first_row = (kAlternates ? 0 : group * kBlocks * kPanelChannels) + warp_in_group() * 16;
#pragma unroll
    for (int half = 0; half < 2 * kBlocks; ++half) {
#pragma unroll
      for (int in = 0; in < kTile.ins; in += kPanelChannels) {
        writer.write(first_row + half / 2 * kPanelChannels + half % 2 * 8, in, [&](int eight, int second, int) {
          return sums[half / 2][in / 2 + 4 * eight + half % 2 * 2 + second];
        });
      }
    }
  }
};

// The same for a 3x3 convolution with a stride of 1. One wgmma takes the three taps of a line of the window: its
// operand continues after every kTile.ins columns one pixel further on.
template <class T, WeightTile kTile>
struct WindowTile {
  static constexpr bool kAlternates = true;
  static constexpr int kPixelBytes = kTile.ins * sizeof(T);
  static constexpr int kLineBytes = kHaloSide * kPixelBytes;
  static constexpr int kLoadBytes = kPanelBytes + kHaloSide * kLineBytes;
  static constexpr int kStageBytes = round_up(kLoadBytes, kTileAlignmentBytes);
  static constexpr int kStripIns = 16;
  using Writer = StripWriter<T, kStripIns, kWindowTaps>;
  static_assert(kTile.outs == kPanelChannels && kTile.alternates);

  float sums[kWindowSide][kWindowSide * kTile.ins / 2] = {};

  template <class Ring>
  __device__ __forceinline__ static void load(const WeightProblem& problem, const Maps& maps, const WeightJob& job,
                                              Ring& ring) {
    const int first_out = job.first_out, first_in = job.first_in;
    const int left = problem.width.pad_before, top = problem.height.pad_before;
    PatchCursor at(problem, job.first_step);
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, ring.advance(), at.advance(problem)) {
      ring.wait_until_free();
      ring.filled().arrive_expecting(kLoadBytes);
      load_box(ring.address(), maps.dy, ring.filled(), {first_out, at.x, at.y, at.image});
      load_box(ring.address() + kPanelBytes, maps.x, ring.filled(), {first_in, at.x - left, at.y - top, at.image});
    }
  }

  // dy goes through registers, since reading it for each of the three lines would exceed shared memory's bandwidth.
  __device__ __forceinline__ void multiply(uint32_t stage, int /*group*/) {
    const auto halo = describe_matrix<kPixelBytes>(stage + kPanelBytes, kPixelBytes, kLineBytes);
    uint32_t outs[kWgmmasInStep][4];
#pragma unroll
    for (int i = 0; i < kWgmmasInStep; ++i) {
      load_channels_by_pixels(outs[i], stage + i * kWgmmaPixels * kPanelRowBytes, 2 * warp_in_group());
      begin_wgmma();
#pragma unroll
      for (int line = 0; line < kWindowSide; ++line) {
        wgmma<T, Major::kOuter>(sums[line], outs[i], halo + (2 * i + line) * kLineBytes);
      }
      commit_wgmma();
      wait_for_wgmma<2>();
    }
  }

  __device__ __forceinline__ void store(const Writer& writer, int /*group*/) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int in = 0; in < kTile.ins; in += kStripIns) {
        writer.write(warp_in_group() * 16 + half * 8, in, [&](int eight, int second, int tap) {
          return sums[tap / kWindowSide][(tap % kWindowSide * kTile.ins + in) / 2 + 4 * eight + 2 * half + second];
        });
      }
    }
  }
};

template <class Tile>
struct Pipeline {
  static constexpr int kStripsBytes = kConsumerGroups * kWarpgroupWarps * Tile::Writer::kBytes;
  using Ring = StageRing<Tile::kStageBytes, kHopperSharedBytes - kStripsBytes>;
  static constexpr int kSharedBytes = kStripsBytes + Ring::kSharedBytes;

  const WeightProblem& problem;
  char* strips;
  Ring ring;

  __device__ __forceinline__ void produce(const Maps& maps) {
    prefetch_tensor_map(maps.x);
    prefetch_tensor_map(maps.dy);
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < problem.schedule.jobs(); index += gridDim.x) {
      const WeightJob job(problem.schedule, index);
      wait_for_previous_kernel();
      Tile::load(problem, maps, job, ring);
    }
  }

  __device__ __forceinline__ void consume(int group) {
    constexpr int kTurnThreads = kConsumerGroups * kWarpgroupThreads;
    const unsigned jobs = problem.schedule.jobs();
    const auto release = [](Barrier freed) {
      if (threadIdx.x % kWarpSize == 0) freed.arrive();
    };
    int turn = 0;
#pragma unroll 1
    for (unsigned index = blockIdx.x; index < jobs; index += gridDim.x, turn ^= 1) {
      const WeightJob job(problem.schedule, index);
      if (Tile::kAlternates && turn != group) {
        ring.skip(job.steps);
        continue;
      }
      Tile tile;
      pin(tile);
      wait_for_previous_kernel();
      // Barrier 1 + g opens when it is group g's turn at the tensor cores.
      if (Tile::kAlternates && index != blockIdx.x) sync_named_barrier(1 + group, kTurnThreads);
      Barrier previous{};
      int step = 0;
#pragma unroll 1
      do {
        ring.wait_until_filled();
        tile.multiply(ring.address(), group);
        if (step > 0) release(previous);
        previous = ring.freed();
        ring.advance();
      } while (++step < job.steps);
      if (Tile::kAlternates && index + gridDim.x < jobs) arrive_at_named_barrier(2 - group, kTurnThreads);
      wait_for_wgmma<0>();
      pin(tile);
      release(previous);
      tile.store({problem, job, strips + (group * kWarpgroupWarps + warp_in_group()) * Tile::Writer::kBytes}, group);
    }
  }

  __device__ __forceinline__ static void pin(Tile& tile) {
#pragma unroll
    for (auto& block : tile.sums) pin_registers(block);
  }
};

template <class T, size_t kIndex>
using TileAt = std::conditional_t<kSm90WeightTiles[kIndex].taps == 1, PointwiseTile<T, kSm90WeightTiles[kIndex]>,
                                  WindowTile<T, kSm90WeightTiles[kIndex]>>;

template <class T, size_t kIndex>
__global__ void __launch_bounds__(kSpecialisedThreads, 1)
    weight_gradient_sm90(const __grid_constant__ WeightProblem problem, const __grid_constant__ Maps maps) {
  using Tile = TileAt<T, kIndex>;
  using Block = Pipeline<Tile>;
  extern __shared__ __align__(kVectorBytes) char shared[];
  Block block{problem, shared, typename Block::Ring(shared + Block::kStripsBytes)};
  if (threadIdx.x == 0) block.ring.init((Tile::kAlternates ? 1 : kConsumerGroups) * kWarpgroupWarps);
  __syncthreads();
  allow_next_kernel();
  const int group = warpgroup_index();
  if (group == 0) {
    shrink_registers_to<kProducerRegisters>();
    if (threadIdx.x < kWarpSize && elect_one_lane()) block.produce(maps);
  } else {
    grow_registers_to<kConsumerRegisters>();
    block.consume(group - 1);
  }
}

Maps map_operands(const WeightProblem& problem) {
  const auto map = [&](const void* base, const PixelStrides& strides, TensorMapAxis channels, int64_t height,
                       int64_t width, int side) {
    const int row_bytes = channels.box * size_bytes(problem.dtype);
    if (problem.taps() == 1) {
      return make_tensor_map(problem.dtype, base, {channels, {width, strides.x, kStepPixels}}, row_bytes);
    }
    return make_tensor_map(
        problem.dtype, base,
        {channels, {width, strides.x, side}, {height, strides.y, side}, {problem.images, strides.image}}, row_bytes);
  };
  return {map(problem.x, problem.x_strides, {problem.ins, 1, std::min(problem.schedule.tile.ins, kPanelChannels)},
              problem.height.input, problem.width.input, kHaloSide),
          map(problem.dy, problem.dy_strides, {problem.outs, 1, kPanelChannels}, problem.height.output,
              problem.width.output, kPatchSide)};
}

template <class T, size_t kIndex = 0>
void launch_tile(const WeightProblem& problem, int blocks, cudaStream_t stream) {
  if constexpr (kIndex + 1 < kSm90WeightTiles.size()) {
    if (problem.schedule.tile != kSm90WeightTiles[kIndex]) return launch_tile<T, kIndex + 1>(problem, blocks, stream);
  }
  launch_kernel(weight_gradient_sm90<T, kIndex>, blocks, kSpecialisedThreads, Pipeline<TileAt<T, kIndex>>::kSharedBytes,
                stream, problem, map_operands(problem));
}

}  // namespace

void launch_weight_gradient_sm90(const WeightProblem& problem, int sm_count, cudaStream_t stream) {
  dispatch_half(problem.dtype,
                [&]<class T>(T) { launch_tile<T>(problem, std::min(problem.schedule.jobs(), sm_count), stream); });
}

}  // namespace headrace::cuda

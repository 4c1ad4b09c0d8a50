// A float32 1D convolution on the tensor cores, with Conv1d's whole prologue and epilogue.
//
// Each operand is split into a TF32 number and a remainder, and three products of those stand for one of float32.
// Tensor cores truncate as they add, so their sums are kept short and added up by ordinary instructions. At best it
// runs at a third of the TF32 rate. Where TF32 is allowed, the remainders are left out.
//
// A block holds its rows of x in shared memory, a round of channels at a time, so the prologue runs once for all the
// taps. The weight is first copied to scratch in the order in which warps want it, and goes from there to registers.
#include "backends/cuda/ampere.cuh"
#include "backends/cuda/indexing.cuh"
#include "backends/cuda/lambda_kernel.h"
#include "backends/cuda/signals/conv1d_problem.cuh"

namespace headrace::cuda {
namespace {

// In one step, a warp multiplies one tap of a slice of input channels by a strip of columns. Columns count through the
// output channels, rounded up to whole quads, phase after phase.
constexpr int kSliceChannels = 16;
constexpr int kStripColumns = 32;
constexpr int kStripFragments = kStripColumns / 8;
constexpr int kStepQuads = kStripFragments * kWarpSize;
// Loads that a thread has in flight as it reads x or the residual.
constexpr int kLoadsAtOnce = 4;

// Warps divide a block's windows, its columns and its steps.
template <int kDown, int kAcross, int kDeep>
struct Tile {
  static constexpr int kWarpWindows = 32;  // Twice as many need more registers than they save loads.
  static constexpr int kFragments = kWarpWindows / 16;
  static constexpr int kWarpsDown = kDown, kWarpsAcross = kAcross, kWarpsDeep = kDeep;
  static constexpr int kWindows = kWarpWindows * kDown;
  static constexpr int kColumns = kStripColumns * kAcross;
  static constexpr int kThreads = kWarpSize * kDown * kAcross * kDeep;
  static constexpr int kBlocksPerSm = 512 / kThreads;
  static constexpr int kRoundChannels = 2 * kSliceChannels * kDeep;
  static constexpr int kSumsPitch = kColumns + 8;  // Spreads a fragment's rows over the banks.
};

struct Tiling {
  int slices, taps;
  int phase_columns;
  int column_tiles, window_tiles;
  int rows, pitch;  // Of x in shared memory.
  bool allow_tf32;

  __host__ __device__ int steps() const { return slices * taps; }
};

struct Quad {
  float values[4];
};

// Channels from `channel` on; zeros from `channels` on.
__device__ __forceinline__ Quad load_quad(const Sequences<const float>& from, int64_t sample, int64_t row,
                                          int64_t channel, int64_t channels) {
  const float* address = from.at(sample, row, channel);
  Quad quad;
  if (from.has_quads && channel + 4 <= channels) {
    load_floats(address, quad.values);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.values[i] = channel + i < channels ? address[i] : 0;
  }
  return quad;
}

// [strip, slice, tap, fragment, lane]: the four depths that the lane holds of its column.
__global__ void __launch_bounds__(kStepQuads)
    pack_weight(const __grid_constant__ Conv1dProblem p, const Tiling tiling, float* packed) {
  begin_kernel();
  const int step = blockIdx.x % tiling.steps();
  const int column = blockIdx.x / tiling.steps() * kStripColumns + threadIdx.x / 4;
  const int phase = column / tiling.phase_columns;
  const int out = column % tiling.phase_columns;
  const int64_t tap = phase < p.phases.count && out < p.out ? p.phases.weight_tap(phase, step % tiling.taps) : -1;
  float values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int in = step / tiling.taps * kSliceChannels + threadIdx.x % 4 + 4 * i;
    values[i] = tap >= 0 && in < p.in ? p.weight_at(out, in, tap) : 0;
  }
  store_floats(packed + 4 * thread_number(), values);
}

// A thread keeps to one quad of channels, so that their prologue stays in registers.
template <class T>
__device__ __forceinline__ void stage_round(const Conv1dProblem& p, const Tiling& tiling, int64_t sample,
                                            int64_t first_row, int first_channel, float* staged) {
  constexpr int kRowQuads = T::kRoundChannels / 4;
  constexpr int kRowsAtOnce = T::kThreads / kRowQuads;
  const int place = threadIdx.x % kRowQuads * 4;
  const int channel = first_channel + place;
  if (channel >= tiling.slices * kSliceChannels) return;
  ChannelSteps steps[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (channel + i < p.in) steps[i] = p.steps_for(sample, channel + i);
  }
  const auto is_inside = [&](int row) {
    return row < tiling.rows && first_row + row >= 0 && first_row + row < p.length;
  };
#pragma unroll 1
  for (int first = threadIdx.x / kRowQuads; first < tiling.rows; first += kLoadsAtOnce * kRowsAtOnce) {
    Quad quads[kLoadsAtOnce];
#pragma unroll
    for (int j = 0; j < kLoadsAtOnce; ++j) {
      const int row = first + j * kRowsAtOnce;
      quads[j] = is_inside(row) ? load_quad(p.x, sample, first_row + row, channel, p.in) : Quad{};
    }
#pragma unroll
    for (int j = 0; j < kLoadsAtOnce; ++j) {
      const int row = first + j * kRowsAtOnce;
      if (is_inside(row)) {
#pragma unroll
        for (int i = 0; i < 4; ++i) quads[j].values[i] = p.prologue(quads[j].values[i], steps[i]);
      }
      const auto& [x, y, z, w] = quads[j].values;
      if (row < tiling.rows) *reinterpret_cast<float4*>(staged + row * tiling.pitch + place) = {x, y, z, w};
    }
  }
}

// Four numbers, each as the nearest TF32 and what is left.
struct SplitQuad {
  uint32_t high[4], low[4];

  __device__ __forceinline__ void set(int i, float value) {
    // The rounding would turn some NaNs into zeros, but the remainder is NaN then.
    high[i] = (__float_as_uint(value) + 0x1000U) & 0xffffe000U;
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }
};

// `address` is this lane's row of the first fragment.
template <bool kExact, int kFragments>
__device__ __forceinline__ void multiply_step(float (&sums)[kFragments][kStripFragments][4], uint32_t address,
                                              uint32_t fragment_bytes, const SplitQuad (&b)[kStripFragments]) {
#pragma unroll
  for (int m = 0; m < kFragments; ++m) {
    SplitQuad a[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t bits[4];
      load_matrices(bits, address + m * fragment_bytes + half * 8 * sizeof(float));
#pragma unroll
      for (int i = 0; i < 4; ++i) a[half].set(i, __uint_as_float(bits[i]));
    }
    // The small terms come first, while the sum is too small for truncation to matter.
    float short_sums[kStripFragments][4] = {};
#pragma unroll
    for (int term = kExact ? 0 : 4; term < 6; ++term) {
      const int half = term % 2;
#pragma unroll
      for (int n = 0; n < kStripFragments; ++n) {
        const uint32_t(&weights)[4] = term / 2 == 1 ? b[n].low : b[n].high;
        mma_16x8x8_tf32(short_sums[n], term / 2 == 0 ? a[half].low : a[half].high, weights[2 * half],
                        weights[2 * half + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < kStripFragments * 4; ++i) sums[m][i / 4][i % 4] += short_sums[i / 4][i % 4];
  }
}

// `sums` is [kWarpsDeep, kWindows, kSumsPitch].
template <class T>
__device__ __forceinline__ void finish_tile(const Conv1dProblem& p, const Tiling& tiling, int64_t sample,
                                            int64_t first_window, int first_column, const float* sums) {
  constexpr int kRowQuads = T::kColumns / 4;
  constexpr int kRowsAtOnce = T::kThreads / kRowQuads;
  constexpr int kLoads = std::min(+kLoadsAtOnce, T::kWindows / kRowsAtOnce);
  const int place = threadIdx.x % kRowQuads * 4;
  const int phase = (first_column + place) / tiling.phase_columns;
  const int out = (first_column + place) % tiling.phase_columns;
  if (phase >= p.phases.count) return;
  const Quad bias = p.bias != nullptr ? load_quad({p.bias}, 0, 0, out, p.out) : Quad{};
  const auto position_of = [&](int row) { return (first_window + row) * p.phases.count + phase - p.phases.crop; };
#pragma unroll 1
  for (int first = threadIdx.x / kRowQuads; first < T::kWindows; first += kLoads * kRowsAtOnce) {
    Quad residuals[kLoads] = {};
    Quad addends[kLoads] = {};
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int64_t position = position_of(first + j * kRowsAtOnce);
      if (position < 0 || position >= p.result_length) continue;
      if (p.residual.data != nullptr) residuals[j] = load_quad(p.residual, sample, position, out, p.out);
      if (p.addend.data != nullptr) addends[j] = load_quad(p.addend, sample, position, out, p.out);
    }
#pragma unroll
    for (int j = 0; j < kLoads; ++j) {
      const int row = first + j * kRowsAtOnce;
      const int64_t position = position_of(row);
      if (position < 0 || position >= p.result_length) continue;
      Quad total = bias;
#pragma unroll
      for (int deep = 0; deep < T::kWarpsDeep; ++deep) {
        Quad part;
        load_floats(sums + (deep * T::kWindows + row) * T::kSumsPitch + place, part.values);
#pragma unroll
        for (int i = 0; i < 4; ++i) total.values[i] += part.values[i];
      }
      activate(p.activation, total.values);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        total.values[i] = (total.values[i] + residuals[j].values[i] + addends[j].values[i]) * p.scale;
      float* to = p.result.at(sample, position, out);
      if (p.result.has_quads && out + 4 <= p.out) {
        store_floats(to, total.values);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (out + i < p.out) to[i] = total.values[i];
        }
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    conv1d_mma(const __grid_constant__ Conv1dProblem p, const __grid_constant__ Tiling tiling, const float* packed) {
  extern __shared__ __align__(16) float shared[];
  const int lane = threadIdx.x % kWarpSize;
  const int warp = threadIdx.x / kWarpSize;
  const int across = warp % T::kWarpsAcross;
  const int first_warp_window = warp / T::kWarpsAcross % T::kWarpsDown * T::kFragments * 16;
  const int deep = warp / (T::kWarpsAcross * T::kWarpsDown);
  const int column_tile = blockIdx.x % tiling.column_tiles;
  const int64_t first_window = int64_t{blockIdx.x / tiling.column_tiles % tiling.window_tiles} * T::kWindows;
  const int64_t sample = blockIdx.x / tiling.column_tiles / tiling.window_tiles;
  const uint32_t row_bytes = tiling.pitch * sizeof(float);
  const uint32_t window_bytes = static_cast<uint32_t>(p.phases.stride) * row_bytes;
  const uint32_t tap_bytes = static_cast<uint32_t>(p.phases.dilation) * row_bytes;
  const uint32_t lane_address =
      shared_address(shared) + (first_warp_window + lane % 16) * window_bytes + lane / 16 * 16;
  const float* weights =
      packed + (int64_t{column_tile * T::kWarpsAcross + across} * tiling.steps() * kStepQuads + lane) * 4;
  begin_kernel();

  // Each step's weights are fetched during the step before it.
  Quad next[kStripFragments];
  const auto fetch = [&](int step) {
    const float* from = weights + int64_t{min(step, tiling.steps() - 1)} * kStepQuads * 4;
#pragma unroll
    for (int n = 0; n < kStripFragments; ++n) load_floats(from + n * kWarpSize * 4, next[n].values);
  };
  float sums[T::kFragments][kStripFragments][4] = {};
  int step = deep;
  int slice = step / tiling.taps;
  int tap = step % tiling.taps;
  fetch(step);
#pragma unroll 1
  for (int first_slice = 0; first_slice < tiling.slices; first_slice += T::kRoundChannels / kSliceChannels) {
    stage_round<T>(p, tiling, sample, first_window * p.phases.stride - p.phases.pad, first_slice * kSliceChannels,
                   shared);
    __syncthreads();
    const int end_slice = min(first_slice + T::kRoundChannels / kSliceChannels, tiling.slices);
#pragma unroll 1
    while (slice < end_slice) {
      SplitQuad b[kStripFragments];
#pragma unroll
      for (int i = 0; i < kStripFragments * 4; ++i) b[i / 4].set(i % 4, next[i / 4].values[i % 4]);
      fetch(step += T::kWarpsDeep);
      const uint32_t address = lane_address + tap * tap_bytes + (slice - first_slice) * kSliceChannels * sizeof(float);
      if (tiling.allow_tf32) {
        multiply_step<false>(sums, address, 16 * window_bytes, b);
      } else {
        multiply_step<true>(sums, address, 16 * window_bytes, b);
      }
      for (tap += T::kWarpsDeep; tap >= tiling.taps; tap -= tiling.taps) ++slice;
    }
    __syncthreads();
  }

  float* own = shared + (deep * T::kWindows + first_warp_window + lane / 4) * T::kSumsPitch + across * kStripColumns +
               lane % 4 * 2;
#pragma unroll
  for (int i = 0; i < T::kFragments * kStripFragments * 2; ++i) {
    const int m = i / (2 * kStripFragments);
    const int n = i / 2 % kStripFragments;
    const int half = i % 2;
    *reinterpret_cast<float2*>(own + (16 * m + 8 * half) * T::kSumsPitch + 8 * n) = {sums[m][n][2 * half],
                                                                                     sums[m][n][2 * half + 1]};
  }
  __syncthreads();
  finish_tile<T>(p, tiling, sample, first_window, column_tile * T::kColumns, shared);
}

// Null unless the tile fits shared memory and makes at least `least_blocks`.
template <class T>
std::unique_ptr<Kernel> try_tile(std::string_view name, const Conv1dProblem& p, const DeviceInfo& device,
                                 int64_t least_blocks) {
  const int64_t slices = ceil_div(p.in, kSliceChannels);
  const int64_t phase_columns = round_up(p.out, 4);
  const int64_t column_tiles = ceil_div(p.phases.count * phase_columns, T::kColumns);
  const int64_t window_tiles = ceil_div(p.phases.windows, T::kWindows);
  const int64_t blocks = p.batch * window_tiles * column_tiles;
  const int64_t rows = (T::kWindows - 1) * p.phases.stride + (p.phases.taps - 1) * p.phases.dilation + 1;
  // An odd number of quads spreads eight rows over all the banks.
  const int64_t pitch = std::min<int64_t>(T::kRoundChannels, slices * kSliceChannels) + 4;
  const int64_t shared_bytes = 4 * std::max<int64_t>(rows * pitch, T::kWarpsDeep * T::kWindows * T::kSumsPitch);
  const int64_t packed_steps = column_tiles * T::kWarpsAcross * slices * p.phases.taps;
  if (blocks < least_blocks || shared_bytes > device.max_shared_bytes ||
      std::max({blocks, packed_steps * kStripColumns}) > std::numeric_limits<int>::max()) {
    return nullptr;
  }
  const auto small = [](int64_t number) { return static_cast<int>(number); };
  const Tiling tiling{small(slices),       small(p.phases.taps), small(phase_columns), small(column_tiles),
                      small(window_tiles), small(rows),          small(pitch),         p.allow_tf32};
  const auto run = [=](const Launch& launch) {
    const Conv1dProblem bound = p.bound_to(launch);
    auto* packed = static_cast<float*>(launch.scratch);
    launch_kernel(pack_weight, packed_steps, kStepQuads, 0, stream_of(launch.queue), bound, tiling, packed);
    launch_kernel(conv1d_mma<T>, blocks, T::kThreads, shared_bytes, stream_of(launch.queue), bound, tiling, packed);
  };
  return make_kernel(name, run, packed_steps * kStepQuads * sizeof(Quad));
}

}  // namespace

std::unique_ptr<Kernel> make_conv1d_mma(const Conv1d& op, const KernelSpec& spec, const DeviceInfo& device) {
  if (op.groups > 1) return nullptr;
  const Conv1dProblem p(op, spec);
  const bool narrow = p.phases.count * round_up(p.out, 4) <= kStripColumns;
  const auto shallow = [&](int64_t least_blocks) {
    return narrow ? try_tile<Tile<4, 1, 1>>("conv1d_mma_128x32", p, device, least_blocks)
                  : try_tile<Tile<2, 2, 1>>("conv1d_mma_64x64", p, device, least_blocks);
  };
  // Where there are channels enough for it, warps that divide the steps keep more of them in flight.
  constexpr int64_t kMostShallowChannels = 64;
  std::unique_ptr<Kernel> kernel = p.in <= kMostShallowChannels ? shallow(device.sm_count) : nullptr;
  if (!kernel && !narrow) kernel = try_tile<Tile<1, 2, 4>>("conv1d_mma_32x64_deep", p, device, device.sm_count);
  if (!kernel) kernel = try_tile<Tile<1, 1, 8>>("conv1d_mma_32x32_deep", p, device, 0);
  return kernel ? std::move(kernel) : shallow(0);
}

}  // namespace headrace::cuda

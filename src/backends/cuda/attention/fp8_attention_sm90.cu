// Flash attention on Hopper with both products in fp8.
//
// Each query has a unit of its own, and so have each tile's keys and values (fp8_tiles.cuh). Each tile is weighed from
// its own peak and summed apart, and then joins the results in float32: the tensor cores keep 14 bits of a sum of fp8
// products, so in one long sum they would drop most of each term.
#include "backends/cuda/attention/describe.h"
#include "backends/cuda/attention/fp8_attention.h"
#include "backends/cuda/attention/fp8_tiles.cuh"
#include "backends/cuda/attention/wgmma_seat.cuh"
#include "backends/cuda/fp8/wgmma.cuh"
#include "backends/cuda/lambda_kernel.h"

namespace headrace::cuda {
namespace {

// After a tile's values come rows of ones, through which the second product also sums the weights.
constexpr int kOnesRows = 8;

// Three warpgroups have too few registers to overlap their own tiles, but overlap one another's.
template <class T>
using Fp8Tiling = WgmmaTiling<T, kFp8TileSide, kFp8TileSide, 3, 1, sizeof(Fp8), kOnesRows * kPanelRowBytes>;

template <class T>
class Fp8Warpgroup : WarpgroupSeat<Fp8Tiling<T>> {
  using Tiling = Fp8Tiling<T>;
  using Seat = WarpgroupSeat<Tiling>;
  using Seat::arguments_, Seat::rings_, Seat::own_queries, Seat::index_, Seat::pass_over;
  static constexpr int kStepDepth = 32;
  static constexpr int kSteps = kFp8TileSide / kStepDepth;

 public:
  __device__ __forceinline__ Fp8Warpgroup(const WgmmaAttentionArguments& arguments, std::byte* shared, int index)
      : Seat(arguments, shared, index) {
    constexpr uint32_t kFourOnes = 0x38383838U;
    static_assert(kOnesRows * kPanelRowBytes == kWarpgroupThreads * sizeof(uint2));
    for (int stage = index; stage < Tiling::kKeyStages; stage += Tiling::kConsumers) {
      std::byte* const ones = shared + Tiling::kValueOffset + stage * Tiling::kKeyTileBytes + kFp8TileBytes;
      reinterpret_cast<uint2*>(ones)[threadIdx.x % kWarpgroupThreads] = {kFourOnes, kFourOnes};
    }
    fence_shared_for_async();
    sync_named_barrier(Seat::kFirstFreeBarrier, Tiling::kConsumers * kWarpgroupThreads);
  }

  __device__ __forceinline__ void run(uint32_t job_index) {
    const int last_tile = (arguments_.keys - 1) / kFp8TileSide;
    const QueryBlock job(arguments_, job_index, Tiling::kRowGroups);
    const float2* units = arguments_.units + (job.batch * arguments_.heads + job.head) * (last_tile + 1);
    rings_.queries.wait_until_filled();
    if (index_ >= job.groups) return sit_out(last_tile);
    round_queries();
#pragma unroll
    for (float& result : results_) result = 0;
    totals_[0] = totals_[1] = 0;
    bases_[0] = bases_[1] = -INFINITY;
    // Apart from the loop, in which the compiler would test every score.
    attend(units[last_tile], arguments_.keys - last_tile * kFp8TileSide);
#pragma unroll 1
    for (int tile = last_tile - 1; tile >= 0; --tile) attend(units[tile], kFp8TileSide);
    scale_rows(results_, {1 / totals_[0], 1 / totals_[1]});
    this->store_results(job, results_);
  }

 private:
  __device__ __forceinline__ void sit_out(int last_tile) {
#pragma unroll 1
    for (int tile = last_tile; tile >= 0; --tile) {
      pass_over(rings_.keys);
      pass_over(rings_.values);
    }
    pass_over(rings_.queries);
  }

  __device__ __forceinline__ void attend(float2 units, int keys) {
    float scores[kFp8TileSide / 2], levels[2];
    multiply_keys(scores);
    if (keys < kFp8TileSide) hide_columns(scores, keys, keys);
    weigh(scores, units.x, levels);
    rings_.values.wait_until_filled();
    add_values(shares_of(levels), units.y);
  }

  // In place: a rounded query fills its row of the first panel.
  __device__ __forceinline__ void round_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x % kWarpgroupThreads / kWarpSize * kWarpQueries + fragment_row(half);
      float values[2 * kSteps][4];
      Peak peak;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int channel = 16 * i + threadIdx.x % 4 * 4;
        const uint32_t address = own_queries() + i / kPanelSteps * Tiling::kQueryPanelBytes +
                                 swizzled<kPanelRowBytes>(row * kPanelRowBytes + channel % kPanelSize * sizeof(T));
        Vector<T, 4> four;
        asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];"
                     : "=r"(four.words[0]), "=r"(four.words[1])
                     : "r"(address)
                     : "memory");
        four.unpack(values[i]);
        for (const float value : values[i]) peak.include(value);
      }
      const float unit = reduce_lanes(peak, 4, [](Peak a, Peak b) { return a | b; }).unit();
      const float inverse = inverse_of_unit(unit);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const float(&x)[4] = values[i];
        const uint32_t address =
            own_queries() + swizzled<kPanelRowBytes>(row * kPanelRowBytes + 16 * i + threadIdx.x % 4 * 4);
        const uint32_t four = pack_fp8(x[0] * inverse, x[1] * inverse, x[2] * inverse, x[3] * inverse);
        asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(four) : "memory");
      }
      query_factors_[half] = arguments_.log2_scale * unit;
    }
    fence_shared_for_async();
    sync_named_barrier(Seat::kFirstOwnBarrier + index_, kWarpgroupThreads);
  }

  __device__ __forceinline__ void multiply_keys(float (&scores)[kFp8TileSide / 2]) {
    const MatrixDescriptor queries = describe_matrix<kPanelRowBytes>(own_queries());
    const MatrixDescriptor keys = describe_matrix<kPanelRowBytes>(rings_.keys.tile());
    rings_.keys.wait_until_filled();
    forget_registers(scores);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma<Fp8>(scores, queries + step * kStepDepth, keys + step * kStepDepth, step > 0);
    commit_wgmma();
    wait_for_wgmma<0>();
    pin_registers(scores);
    rings_.keys.release();
  }

  // An fp8's bits are 8 times its logarithm, to within its own precision, so a weight needs no exponential: the score
  // is scaled to those bits. A float16 of so many of its least steps has them in its lower byte. `levels` get the
  // logarithms of what each row's weights lack, up to a constant.
  __device__ __forceinline__ void weigh(const float (&scores)[kFp8TileSide / 2], float key_unit, float (&levels)[2]) {
    constexpr float kLeastHalf = 0x1p-24F, kOctave = 8 * kLeastHalf, kLargestFp8 = 0x7e * kLeastHalf;
    float slopes[2], offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      slopes[half] = query_factors_[half] * (key_unit * kOctave);
      // Rounded down, since the next bits mean NaN.
      offsets[half] = __fmaf_rd(-row_peak(scores, half), slopes[half], kLargestFp8);
      levels[half] = offsets[half] * (-1 / kOctave);
    }
    const auto in_lower_bytes = [&](int first) {
      const int half = fragment_half(first);
      uint32_t bits;
      asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;"
          : "=r"(bits)
          : "f"(fmaf(scores[first + 1], slopes[half], offsets[half])),
            "f"(fmaf(scores[first], slopes[half], offsets[half])));
      return bits;
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int first = 16 * step + i / 2 * 8 + i % 2 * 2;
        weights_[step][i] = __byte_perm(in_lower_bytes(first), in_lower_bytes(first + 4), 0x6420);
      }
      pin_registers(weights_[step]);
    }
  }

  // The factors with which a tile's sums join the results. Those move to a new base only before they could overflow.
  __device__ __forceinline__ float2 shares_of(const float (&levels)[2]) {
    constexpr float kHeadroom = 24;
    if (__any_sync(kWholeWarp, fmaxf(levels[0] - bases_[0], levels[1] - bases_[1]) > kHeadroom)) {
      float corrections[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float base = fmaxf(bases_[half], levels[half]);
        corrections[half] = power_of_two(bases_[half] - base);
        bases_[half] = base;
        totals_[half] *= corrections[half];
      }
      scale_rows(results_, {corrections[0], corrections[1]});
    }
    return {power_of_two(levels[0] - bases_[0]), power_of_two(levels[1] - bases_[1])};
  }

  // The tile's sums take the registers of its scores.
  __device__ __forceinline__ void add_values(float2 shares, float unit) {
    constexpr int kResults = kFp8TileSide / 2;
    float sums[kResults + kOnesRows / 2];
    const MatrixDescriptor values = describe_matrix<kPanelRowBytes>(rings_.values.tile());
    forget_registers(sums);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) wgmma<Fp8>(sums, weights_[step], values + step * kStepDepth, step > 0);
    commit_wgmma();
    wait_for_wgmma<0>();
    pin_registers(sums);
    rings_.values.release();
    totals_[0] = fmaf(sums[kResults], shares.x, totals_[0]);
    totals_[1] = fmaf(sums[kResults + 2], shares.y, totals_[1]);
    const float factors[] = {shares.x * unit, shares.y * unit};
#pragma unroll
    for (int i = 0; i < kResults; ++i) results_[i] = fmaf(sums[i], factors[fragment_half(i)], results_[i]);
    pin_registers(results_);
  }

  uint32_t weights_[kSteps][4];
  float query_factors_[2], bases_[2], totals_[2];
  float results_[kFp8TileSide / 2];
};

int64_t count_tiles(const AttentionProblem& problem) {
  return problem.batch * problem.heads * ceil_div(problem.keys, kFp8TileSide);
}

template <class T>
void launch_fp8_attention(const AttentionProblem& problem, void* scratch, const DeviceInfo& device,
                          cudaStream_t stream) {
  const int64_t tiles = count_tiles(problem);
  auto* bytes = static_cast<Fp8*>(scratch);
  const Fp8Tiles rounded{bytes, bytes + tiles * kFp8TileBytes,
                         reinterpret_cast<float2*>(bytes + 2 * tiles * kFp8TileBytes)};
  launch_kernel(round_tiles<T>, dim3(2 * tiles), kTeamBlockThreads, 0, stream, problem, rounded);
  const auto map_of = [&](const Fp8* data) {
    const int64_t rows = round_up(problem.keys, kFp8TileSide);
    return make_tensor_map(DType::kFloat8E4M3, data,
                           {{kFp8TileSide, 1, kFp8TileSide},
                            {rows, kFp8TileSide, kFp8TileSide},
                            {problem.heads, rows * kFp8TileSide},
                            {problem.batch, problem.heads * rows * kFp8TileSide}},
                           kPanelRowBytes);
  };
  WgmmaAttentionArguments arguments{};
  arguments.key = map_of(rounded.keys);
  arguments.value = map_of(rounded.values);
  arguments.units = rounded.units;
  launch_warpgroups<Fp8Tiling<T>, Fp8Warpgroup<T>>(problem, arguments, device, stream);
}

}  // namespace

std::unique_ptr<Kernel> try_fp8_attention(const Attention& op, const KernelSpec& spec, const DeviceInfo& device) {
  constexpr int kNextSmallerHead = 80;
  if (!op.allow_fp8 || !device.hopper) return nullptr;
  const AttentionProblem unbound = describe_attention(op, spec, spec.result);
  if (!is_plain(unbound, spec) || unbound.head_size <= kNextSmallerHead || unbound.head_size > kFp8TileSide)
    return nullptr;
  const auto attend = dispatch_half(spec.result.dtype, []<class T>(T) { return &launch_fp8_attention<T>; });
  return make_kernel(
      "attention_fp8_wgmma_192x128x128",
      [=](const Launch& launch) {
        AttentionProblem problem = unbound;
        bind_operands(problem, launch);
        problem.result.data = launch.result;
        attend(problem, launch.scratch, device, stream_of(launch.queue));
      },
      count_tiles(unbound) * (2 * kFp8TileBytes + sizeof(float2)));
}

}  // namespace headrace::cuda
